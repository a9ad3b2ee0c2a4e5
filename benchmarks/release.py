"""This checkout against the first release. Each side runs in a process of its own."""

import inspect
import pkgutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import median
from typing import Any

import torch
import yaml

import graphrl as gr

COMMIT = "659da2d"
HERE = Path(__file__).parents[1]


def _one_call() -> Callable[[], float]:
    """On 50 nodes and 200 edges. The first release has no controller, and gets a ready step."""

    class Fifty(gr.GraphEnv):
        def __init__(self) -> None:
            spec = gr.GraphSpec(nodes={"x": 8}, edges={"edge_attr": 2})
            super().__init__(spec, action=gr.SelectNode())

        def new_episode(self) -> None:
            x, features = (self.rng.random(shape, "float32") for shape in [(50, 8), (200, 2)])
            edges = self.rng.integers(50, size=(2, 200))
            self.graph = {"x": x, "edge_index": edges, "edge_attr": features}

        def observe(self) -> Any:
            return gr.Observation(self.graph)

        def act(self, action: int) -> Any:
            return gr.Outcome()

    from torchrl.envs import ExplorationType, set_exploration_type

    env = Fifty()
    policy, step = gr.GraphActor(env).eval(), env.reset()
    call = partial(policy, step)
    if hasattr(gr, "Controller"):
        call = partial(gr.Controller(policy), env.graph)

    def measure() -> float:
        started = time.perf_counter()
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            for _ in range(200):
                call()
        return (time.perf_counter() - started) / 200

    return measure


def _one_batch(name: str) -> Callable[[], float]:
    """With the first release's config, after DQN's warm-up."""
    show = ["git", "show", f"{COMMIT}:configs/{name}.yaml"]
    config = yaml.safe_load(subprocess.check_output(show, cwd=HERE))
    algorithm = getattr(gr, config["algorithm"].pop("name").upper())(**config["algorithm"])
    env = partial(pkgutil.resolve_name(config["env"]), **config["env_args"])
    options = {key: config[key] for key in ("encoder", "num_envs")}
    if name == "max_cut" and "normalize" in inspect.signature(gr.train).parameters:
        options["normalize"] = False  # as its config has it today

    def measure() -> float:
        run = gr.train(env, algorithm, frames=8 * 1024, validations=0, **options)
        ends = [seconds for _, seconds in run.metrics["seconds"]]
        return (ends[-1] - ends[1]) / (len(ends) - 2)

    return measure


@contextmanager
def _side(root: Path) -> Iterator[Callable[[str], float]]:
    code = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-W", "ignore", "-c", f"import sys; sys.path.insert(0, ''); {code}"]
    with subprocess.Popen(command, cwd=root, **pipes) as process:

        def ask(name: str) -> float:
            print(name, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield ask


def release(device: str) -> None:
    archive = subprocess.run(["git", "archive", COMMIT], cwd=HERE, capture_output=True, check=True)
    with ExitStack() as cleanup:
        old = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
            files.extractall(old, filter="data")
        ours, theirs = (cleanup.enter_context(_side(root)) for root in (HERE, old))
        for name, repeats in (("call", 15), ("swarm", 5), ("max_cut", 5)):
            pairs = [(ours(name), theirs(name)) for _ in range(repeats)]
            a, b = (1000 * median(own) for own in zip(*pairs, strict=True))
            ratio, label = median(y / x for x, y in pairs), f"{name}, against {COMMIT}"
            print(f"{label:<64}{ratio:7.2f}x  ({a:,.2f} ms, {b:,.2f} ms)", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    measures = {"call": _one_call(), **{name: _one_batch(name) for name in ("swarm", "max_cut")}}
    for line in sys.stdin:
        print(measures[line.strip()](), flush=True)
