"""How often the host would wait for a GPU."""

from functools import partial

import pytest
import torch

import graphrl as gr
from graphrl.algorithms.ppo import PPOLearner
from graphrl.policy.gnn.derived import DERIVED
from graphrl.tasks import JobShop, MaxCut, Routing, Swarm, VertexCover
from tests.devices.simulated import host_syncs
from tests.formats.envs import Fleet
from tests.policy.towns import Drivers
from tests.support import Churn


def test_the_counter_sees_each_kind_of_wait(device):
    values = torch.arange(3, device=device)
    with host_syncs() as waits:
        (values + 1).sum()
        assert not waits
        values.sum().item(), values.tolist(), values[values > 0], values.nonzero()
    assert len(waits) == 4


def waits_of_a_minibatch(env, derived, device, monkeypatch):
    step, counts = PPOLearner._step, []

    def counted(*arguments):
        with host_syncs() as waits:
            step(*arguments)
        counts.append(len(waits))

    monkeypatch.setattr(PPOLearner, "_step", counted)
    algorithm = gr.PPO(frames_per_batch=16, minibatch_size=8, epochs=1)
    encoder = {"hidden": 8, "depth": 1, "derived": derived}
    gr.train(env, algorithm, frames=16, num_envs=2, encoder=encoder, validations=0, device=device)
    monkeypatch.undo()
    return max(counts[1:])  # the first makes the optimiser's state


@pytest.mark.parametrize("env", [VertexCover, MaxCut, JobShop, Swarm, Routing, Churn, Fleet])
def test_a_ppo_minibatch_without_searches_waits_at_most_five_times(device, env, monkeypatch):
    assert 1 <= waits_of_a_minibatch(env, ["differences", "relative"], device, monkeypatch) <= 5


def test_all_searches_of_the_encoders_wait_twice_and_so_does_each_pair(device, monkeypatch):
    bare, encoders, pairs = (
        waits_of_a_minibatch(partial(Drivers, 5, 2), derived, device, monkeypatch)
        for derived in ([], sorted({*DERIVED} - {"pairs"}), ["pairs"])
    )
    assert encoders - bare == 2
    # The goal, for the actor and the critic; the goal and the car, for each of two selections; and
    # the earlier choice. The second selection runs again for its entropy.
    assert pairs - bare == 2 * (2 + 4 + 1 + 3)


@pytest.mark.parametrize("task", [VertexCover, MaxCut, JobShop])
def test_an_env_on_the_device_copies_no_field_to_the_host(device, task, monkeypatch):
    env, cpu, sizes = task(num_envs=2, device=device), torch.Tensor.cpu, []
    state = env.rand_action(env.reset())
    monkeypatch.setattr(torch.Tensor, "cpu", lambda own: sizes.append(own.numel()) or cpu(own))
    env.step(state)
    assert sizes == []


@pytest.mark.parametrize(
    ("field", "value", "message"), [("x", torch.nan, "finite"), ("edge_index", 999, "got 999")]
)
def test_its_faults_are_still_named_unless_checks_are_off(device, field, value, message):
    class Faulty(VertexCover):
        def observe(self):
            seen = super().observe()
            seen.graph[field] = torch.full_like(seen.graph[field], value)
            return seen

    with pytest.raises(ValueError, match=message):
        Faulty(device=device).reset()
    if field == "x":
        env = gr.vectorize(partial(Faulty, device=device), 2, checks=False)
        assert env.reset()["graph", "x"].isnan().all()
