"""Networks that a release trained or saved give the outputs that it recorded."""

import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from torchrl.envs import ExplorationType, set_exploration_type

import graphrl as gr
from graphrl.runs.migrations import ClampedNormal
from tests.formats import cases
from tests.formats.envs import Duel, Everything
from tests.support import as_lists

V1 = Path(__file__).with_name("v1")


def flat(leaf):
    return leaf.concat() if isinstance(leaf, gr.Ragged) else leaf


def assert_plays_as_recorded(module, make_env, path, drawn=()):
    recorded = gr.load_rollout(path).steps
    keys = [key for key in recorded.keys(True, True) if key not in drawn]
    if make_env is cases.OLD_SPREAD:  # version 1 gave it seeds above 2^31, so other episodes
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            played = module(recorded.exclude(*module.out_keys))
    else:
        played, _ = cases.greedy_rollout(module, make_env, recorded)
    if isinstance(module, gr.GraphCritic):  # the actions beside it were random
        keys = module.in_keys + module.out_keys
    elif V1 in path.parents and make_env in (cases.HalfOpen, cases.EveryPart):
        # Version 1 had a wrong density at a bound.
        keys.remove("action_log_prob")
    expected, found = ({key: flat(steps[key]) for key in keys} for steps in (recorded, played))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        *product(["v1"], cases.RUNS),
        *product(["v2"], cases.RUNS_OF_VERSION_2),
        *product(["v3"], cases.RUNS_OF_VERSION_3),
        *product(["v4"], cases.RUNS_OF_VERSION_4),
    ],
)
def test_a_run_acts_as_it_did_before_and_after_it_is_resumed(version, name, tmp_path):
    env, algorithm, encoder = (cases.RUNS | cases.LATER_RUNS)[name]
    frozen = V1.with_name(version) / "runs" / name
    folder, recorded = shutil.copytree(frozen, tmp_path / name), frozen / "greedy.safetensors"
    code = encoder if name in ("layer_class", "layer_function", "own_encoder") else None
    for checkpoint in ("best", "last"):
        policy = gr.load_run(folder, checkpoint=checkpoint, encoder=code).policy
        assert_plays_as_recorded(policy, env, recorded)

    settings = {"num_envs": 2, "validations": 0, "encoder": encoder, "out": folder, "resume": True}
    untrained = gr.train(env, algorithm, frames=8, **settings)
    assert_plays_as_recorded(untrained.policy, env, recorded)

    run = gr.train(env, algorithm, frames=16, **settings)
    assert [frames for frames, _ in run.metrics["seconds"]] == [8, 16]
    assert [frames for frames, _ in run.metrics["train/grad_norm"]] == [16]
    loaded = gr.load_run(folder, encoder=code).policy
    torch.testing.assert_close(loaded.state_dict(), run.policy.state_dict())


def test_a_run_holds_the_network_of_its_fixed_group():
    folder = V1.with_name("v4") / "runs" / "duel_fixed"
    assert_plays_as_recorded(gr.load_run(folder).policy, Duel, folder / "greedy.safetensors")


def test_a_rollout_of_version_2_knows_its_turns_and_dependent_parts():
    rollout = gr.load_rollout(V1.with_name("v4") / "runs" / "duel_ppo" / "greedy.safetensors")
    rollout.steps["next"] = rollout.steps[:, [1, 2, 2]]  # the file has only what the policy saw
    rollout.steps["next", "red", "reward"] = torch.ones(2, 3, 1, 1)
    rollout.steps["next", "blue", "reward"] = torch.zeros(2, 3, 1, 1)
    dataset = gr.RolloutDataset(rollout)
    assert [len(step.red_id) for step in dataset] == [1, 0, 1] * 2
    assert dataset[0].red_reward.tolist() == [2]  # with that of the step on which red waited
    for step in dataset:
        edges = [*step.edge_index.T.tolist(), [-1, -1]]
        for move in torch.stack([step.red_action_from, step.red_action_to], 1).tolist():
            assert move in edges


@pytest.mark.parametrize("name", cases.MODULES)
def test_a_state_dict_gives_the_same_outputs_also_when_saved_again(name):
    env, make = cases.MODULES[name]
    state, options = torch.load(V1 / "modules" / f"{name}.pt"), {}
    if name in ("actor", "actor_half_open"):
        with pytest.raises(ValueError, match=r"normal=graphrl\.runs\.migrations\.ClampedNormal"):
            gr.upgrade_state_dict(make(env()), state)
        options = {"normal": ClampedNormal}
    first, second = make(env(), **options), make(env(), **options)
    gr.upgrade_state_dict(first, state)
    second.load_state_dict(first.state_dict())
    for module in (first, second):
        assert_plays_as_recorded(module, env, V1 / "modules" / f"{name}.safetensors")


@pytest.mark.parametrize("conv", cases.ENCODERS)
def test_an_encoders_state_dict_gives_the_same_embeddings(conv):
    env, saved = Everything(), torch.load(V1 / "modules" / "encoders.pt")[conv]
    encoder = cases.ENCODERS[conv](env)
    gr.upgrade_state_dict(encoder, saved["state_dict"])
    steps = gr.load_rollout(V1 / "modules" / "q.safetensors").steps
    found = encoder(gr.GraphBatcher(env.observation_spec)(steps).data)
    torch.testing.assert_close(found, saved["output"], rtol=1e-3, atol=1e-4)


def test_pickled_packed_steps_open():
    steps = torch.load(V1 / "packed_steps.pt", weights_only=False)
    assert isinstance(steps["graph", "x"], gr.Ragged)
    assert as_lists(steps) == as_lists(gr.load_rollout(V1 / "rollout.safetensors").steps)
