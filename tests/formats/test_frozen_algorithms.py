"""Runs of every algorithm from version 4 act, and go on learning, as that release did."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import graphrl as gr
from tests.formats import every_algorithm
from tests.formats.test_frozen_networks import assert_plays_as_recorded

V4 = Path(__file__).with_name("v4")
DRAWN = {"ppo_fixed": [("hens", "action")]}  # by the random policy


def code_of(name):
    """The arguments that load_run needs, as a run holds no code."""
    _, algorithm, arguments = every_algorithm.RUNS[name]
    if name in ("stock_loss", "own_actors"):
        return {"algorithm": type(algorithm)}
    if name in ("ppo_code", "ppo_encoder"):
        return {key: value for key, value in arguments.items() if key != "normalize"}
    return {}


@pytest.mark.parametrize("checkpoint", ["best", "last"])
@pytest.mark.parametrize("name", every_algorithm.RUNS)
def test_a_run_acts_as_it_did(name, checkpoint):
    folder, env = V4 / "algorithms" / name, every_algorithm.RUNS[name][0]
    policy = gr.load_run(folder, checkpoint=checkpoint, **code_of(name)).policy
    assert_plays_as_recorded(policy, env, folder / "greedy.safetensors", DRAWN.get(name, ()))


@pytest.mark.parametrize("name", every_algorithm.RUNS)
def test_a_resumed_run_has_the_losses_gradients_and_outputs_that_it_had(name, tmp_path):
    """The second update also shows the optimiser's state and the target networks."""
    frozen, env = V4 / "algorithms" / name, every_algorithm.RUNS[name][0]
    folder = shutil.copytree(frozen, tmp_path / name)
    frames = gr.load_run(folder, **code_of(name)).frames
    batch = gr.load_rollout(frozen / "batch.safetensors").steps
    run = every_algorithm.resume_on(batch, name, folder, frames)
    for metric, expected in json.loads((frozen / "metrics.json").read_text()).items():
        found = [value for _, value in run.metrics[metric]]
        assert found == pytest.approx(expected, rel=2e-3, abs=1e-4), metric
    assert_plays_as_recorded(run.policy, env, frozen / "resumed.safetensors", DRAWN.get(name, ()))
    loaded = gr.load_run(folder, **code_of(name)).policy
    torch.testing.assert_close(loaded.state_dict(), run.policy.state_dict())


@pytest.mark.parametrize("name", every_algorithm.SAVED)
def test_a_policy_from_save_run_acts_as_it_did(name):
    folder, env = V4 / "saved" / name, every_algorithm.SAVED[name][0]
    assert_plays_as_recorded(gr.load_run(folder).policy, env, folder / "greedy.safetensors")
