"""Files that a release wrote. They never change: a new format version adds a folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torchrl.envs import ExplorationType, set_exploration_type

import graphrl as gr
from tests import puzzles
from tests.support import RICH, as_lists

V1 = Path(__file__).with_name("v1")
SETTINGS = {"encoder": {"hidden": 4, "depth": 1}, "num_envs": 2, "validations": 0}
REPLAY = {"frames_per_batch": 8, "warmup_frames": 0, "updates": 2, "buffer_size": 16, "lr": 0.1}
RUNS = {
    "ppo": (puzzles.Doors, gr.PPO(frames_per_batch=8, lr=0.1, memory=True)),
    "dqn": (puzzles.PickEdge, gr.DQN(**REPLAY, prioritized=True)),
    "qmix": (puzzles.Whisper, gr.QMIX(**REPLAY)),
    "sac": (puzzles.Doors, gr.SAC(**REPLAY)),
}


def expected(name):
    return json.loads((V1 / "expected.json").read_text())[name]


def outputs(policy, make_env):
    env = gr.vectorize(make_env, 2)
    env.set_seed(0)
    module = getattr(policy, "q", policy)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        step = module(env.reset())
    return [x for key in sorted(module.out_keys) for x in step[key].flatten().tolist()]


def plain_values(steps):
    return json.loads(json.dumps(as_lists(steps), default=str))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_acts_as_it_did_and_resumes(name, tmp_path):
    (env, algorithm), folder = RUNS[name], shutil.copytree(V1 / name, tmp_path / name)
    for checkpoint in ("best", "last"):
        policy = gr.load_run(folder, checkpoint=checkpoint).policy
        assert outputs(policy, env) == pytest.approx(expected(name), rel=1e-3, abs=1e-4)
    run = gr.train(env, algorithm, frames=16, out=folder, resume=True, **SETTINGS)
    assert run.metrics["seconds"][0] == gr.load_run(V1 / name).metrics["seconds"][0]
    assert [frames for frames, _ in run.metrics["train/grad_norm"]] == [16]


def test_a_rollout_and_a_buffer_hold_their_steps():
    rollout, storage = gr.load_rollout(V1 / "rollout.safetensors"), gr.GraphStorage(8)
    storage.loads(V1 / "buffer")
    assert (rollout.spec, rollout.steps.batch_size) == (RICH, (2, 3))
    assert plain_values(rollout.steps.reshape(-1)) == plain_values(storage[:]) == expected("steps")
