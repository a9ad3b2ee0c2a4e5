"""How often the host would wait for a GPU."""

import pytest
import torch

import graphrl as gr
from graphrl.algorithms.ppo import PPOLearner
from graphrl.tasks import JobShop, MaxCut, Routing, Swarm, VertexCover
from tests.devices.simulated import host_syncs
from tests.formats.envs import Fleet
from tests.support import Churn


def test_the_counter_sees_each_kind_of_wait(device):
    values = torch.arange(3, device=device)
    with host_syncs() as waits:
        (values + 1).sum()
        assert not waits
        values.sum().item(), values.tolist(), values[values > 0], values.nonzero()
    assert len(waits) == 4


@pytest.mark.parametrize("env", [VertexCover, MaxCut, JobShop, Swarm, Routing, Churn, Fleet])
def test_a_ppo_minibatch_waits_at_most_five_times(device, env, monkeypatch):
    step, counts = PPOLearner._step, []

    def counted(*arguments):
        with host_syncs() as waits:
            step(*arguments)
        counts.append(len(waits))

    monkeypatch.setattr(PPOLearner, "_step", counted)
    algorithm, encoder = gr.PPO(frames_per_batch=16, minibatch_size=8), {"hidden": 8, "depth": 1}
    gr.train(env, algorithm, frames=16, num_envs=2, encoder=encoder, validations=0, device=device)
    assert 1 <= max(counts[1:]) <= 5  # the first makes the optimiser's state
