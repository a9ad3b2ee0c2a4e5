"""Runs that a release trained on adapted envs fit the envs that the adapters make today."""

import shutil
from pathlib import Path

import pytest
import torch
from torchrl.envs import ExplorationType, set_exploration_type

import graphrl as gr
from tests.formats import adapted
from tests.formats.test_frozen_networks import assert_plays_as_recorded

FROZEN = {env: Path(__file__).with_name("v1") for env in adapted.RUNS}
FROZEN |= {env: Path(__file__).with_name("v4") for env in adapted.RUNS_OF_VERSION_4}


@pytest.mark.parametrize("env", FROZEN)
def test_a_run_acts_as_it_did_is_evaluated_and_resumes(env, tmp_path):
    folder = shutil.copytree(FROZEN[env] / "adapters" / env.__name__, tmp_path / "run")
    assert gr.load_rollout(folder / "greedy.safetensors").spec == env().observation_spec["graph"]
    policy = gr.load_run(folder).policy
    if env is adapted.groups:  # version 1 gave it seeds above 2^31, so other episodes
        recorded = gr.load_rollout(folder / "greedy.safetensors").steps
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            played = policy(recorded.exclude(*policy.out_keys))
        for key in policy.out_keys:
            torch.testing.assert_close(played[key], recorded[key], rtol=1e-3, atol=1e-4)
    else:
        assert_plays_as_recorded(policy, env, folder / "greedy.safetensors")
    assert gr.evaluate(policy, env, episodes=2).lengths == [3, 3]
    run = gr.train(env, adapted.PPO, frames=16, out=folder, resume=True, **adapted.SETTINGS)
    assert [frames for frames, _ in run.metrics["seconds"]] == [8, 16]


def test_a_run_without_the_field_is_refused_on_an_env_that_has_it():
    policy = gr.load_run(FROZEN[adapted.heterogeneous] / "adapters" / "heterogeneous").policy
    with pytest.raises(ValueError, match="legal"):
        gr.Controller(policy, adapted.masked_type())
