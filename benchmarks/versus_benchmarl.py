"""IPPO on VMAS navigation, here and in BenchMARL, which needs an environment of its own.

Both sides have 8 agents on a full graph, 60 envs, batches of 6,000 frames, 4 epochs of 15
minibatches, no scaling, and a separate actor and critic with two rounds of messages. BenchMARL's
have two GraphConv and two linear layers of 64. Ours are as wide as gives them as many weights.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch_geometric.nn import GraphConv
from torchrl.envs import VmasEnv
from vmas.simulator.environment import Environment

from benchmarks.timing import accounts

ROOT = Path(__file__).parents[1]
FRAMES = 18_000


def _ours() -> Any:
    import graphrl as gr
    from benchmarks.graphs import BARE

    def make_env(num_envs: int) -> Any:
        env = VmasEnv("navigation", num_envs=num_envs, n_agents=8, max_steps=100, shared_rew=False)
        return env.append_transform(gr.ProximityGraph(position=None))

    ippo = gr.PPO(
        frames_per_batch=6000,
        minibatch_size=400,
        epochs=4,
        lr=5e-5,
        centralized=False,
        shared_critic=False,
    )
    return lambda: gr.train(
        make_env,
        ippo,
        frames=FRAMES,
        num_envs=60,
        encoder=BARE | {"hidden": 46, "depth": 2},
        validations=0,
        normalize=False,
    )


def _theirs() -> Any:
    from benchmarl.algorithms import IppoConfig
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Experiment, ExperimentConfig
    from benchmarl.models import GnnConfig, MlpConfig, SequenceModelConfig

    task, config = VmasTask.NAVIGATION.get_from_yaml(), ExperimentConfig.get_from_yaml()
    task.config |= {"n_agents": 8, "max_steps": 100, "shared_rew": False}
    vars(config).update(
        max_n_frames=FRAMES, on_policy_collected_frames_per_batch=6000, lr=5e-5,
        on_policy_n_envs_per_worker=60, on_policy_n_minibatch_iters=4, on_policy_minibatch_size=400,
        evaluation=False, loggers=[], create_json=False, render=False, save_folder=".",
    )  # fmt: skip

    def model() -> Any:
        gnns = [GnnConfig("full", False, GraphConv) for _ in range(2)]
        mlp = MlpConfig([64, 64], torch.nn.Linear, torch.nn.ReLU)
        return SequenceModelConfig([*gnns, mlp], [64, 64])

    return lambda: Experiment(task, IppoConfig.get_from_yaml(), model(), 0, config, model()).run()


def _other_python() -> Path:
    """An environment with BenchMARL's own TorchRL, that sees this one's torch, PyG and VMAS."""
    home = Path(sys.prefix, "benchmarl")
    python = home / "bin" / "python"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
        (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
        wanted = ["benchmarl==1.5.2", f"torch=={torch.__version__.partition('+')[0]}"]
        subprocess.run([python, "-m", "pip", "install", "-q", *wanted], check=True)
        (home / "ready").touch()
    return python


def _timed(python: Any, side: str) -> dict[str, float]:
    code = (
        f"import sys; sys.path.append({str(ROOT)!r}); import {__name__} as b; b.time_one(b.{side})"
    )
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([python, "-c", code], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def time_one(prepare: Any) -> None:
    torch.set_num_threads(1)
    run, started = prepare(), time.perf_counter()
    methods = ("step", "reset", "reset_at", "get_from_scenario")
    with accounts(simulator=[(Environment, name) for name in methods]) as spent:
        run()
    print(json.dumps({"all": time.perf_counter() - started, "rest": spent["rest"]}))


def benchmarl(device: str) -> None:
    other = _other_python()
    pairs = [(_timed(sys.executable, "_ours"), _timed(other, "_theirs")) for _ in range(3)]
    for key, name in (
        ("all", "IPPO, against BenchMARL"),
        ("rest", "the same, without the simulator"),
    ):
        a, b = (median(run[key] for run in side) for side in zip(*pairs, strict=True))
        print(
            f"{name:<64}{median(t[key] / o[key] for o, t in pairs):7.2f}x  ({a:.1f} s, {b:.1f} s)"
        )
