"""This checkout against the last release, on the other benchmarks' work.

Each side runs this file in a process of its own, so it may use only names that both have.
"""

import functools
import inspect
import pkgutil
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
import yaml
from tensordict import lazy_stack
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer

import graphrl as gr
from benchmarks import covers
from benchmarks.encoder import _tour_steps, both_ways
from benchmarks.graphs import BATCHER, SPEC, random_steps
from benchmarks.plain import tuned_on
from benchmarks.replay import _add, _episodes
from benchmarks.timing import seconds, times
from graphrl.tasks import Swarm

COMMIT = "cf937a8"
HERE = Path(__file__).parents[1]
Work = Callable[[], Any]
AS_RELEASED = {"hidden": 64, "depth": 3, "conv": "sage", "reverse": False}
if "derived" in inspect.signature(gr.GraphEncoder).parameters:  # this file runs on both sides
    AS_RELEASED |= {"whole": None, "derived": []}


def _batch(count: int, repeats: int, packed: bool) -> Work:
    steps = random_steps(count)
    return times(repeats, partial(BATCHER, BATCHER.pack(steps) if packed else steps))


def _encode(spec: gr.GraphSpec, degree: int, **settings: Any) -> Work:
    data = gr.GraphBatcher(spec)(random_steps(256, degree=degree)).data
    return times(2, partial(both_ways, gr.GraphEncoder(spec, **AS_RELEASED | settings), data))


def _static(acting: bool) -> Work:
    spec = gr.GraphSpec(nodes={"place": 2, "seen": 1}, edges={"length": 1})
    batcher, by_step = gr.GraphBatcher(spec), _tour_steps(16, 50, "cpu")
    network = gr.GraphEncoder(spec, **AS_RELEASED, static=["place", "length"])
    if not acting:
        minibatch = lazy_stack([step for steps in by_step[:16] for step in steps])
        return times(2, partial(both_ways, network, batcher(minibatch).data))
    batches = [batcher(lazy_stack(steps)).data for steps in by_step]
    return torch.no_grad()(lambda: [network(data) for data in batches])


def _collect(make_env: Callable[[], Any]) -> Work:
    env = gr.vectorize(make_env, 64)
    return iter(Collector(env, gr.GraphActor(env), frames_per_batch=1024)).__next__


def _replay(adding: bool) -> Work:
    episodes = _episodes(4, 250, "cpu")
    buffer = ReplayBuffer(storage=gr.GraphStorage(10_000), batch_size=256)
    _add(buffer, episodes, 10_000)
    if adding:
        return partial(_add, buffer, episodes, 10_000)
    return times(50, lambda: BATCHER(buffer.sample()))


def _control(make_env: Callable[[], gr.GraphEnv]) -> Work:
    env = make_env()
    env.set_seed(0)
    env.reset()
    actor = gr.GraphActor(
        env, encoder=gr.GraphEncoder(env.observation_spec["graph"], **AS_RELEASED)
    )
    return times(100, partial(gr.Controller(actor.eval()), env.observe()))


def _train(name: str, batches: int = 2, **changes: Any) -> Work:
    """The start of a shipped config's run, as the release has the config."""
    show = ["git", "show", f"{COMMIT}:configs/{name}.yaml"]
    config = yaml.safe_load(subprocess.check_output(show, cwd=HERE))
    kind = getattr(gr, config["algorithm"].pop("name").upper())
    algorithm = kind(**config["algorithm"] | changes)
    env = partial(pkgutil.resolve_name(config["env"]), **config.get("env_args", {}))
    options = {key: config[key] for key in ("encoder", "num_envs", "normalize") if key in config}
    options["encoder"] = AS_RELEASED | options["encoder"]
    frames = batches * algorithm.frames_per_batch
    return partial(gr.train, env, algorithm, frames=frames, validations=0, **options)


class _Solvable(covers.Python):
    def new_episode(self, instance: int | None = None) -> None:
        self.cover.number, self.cover.episodes = instance or 0, 0
        super().new_episode()


def _solve() -> Work:
    env = _Solvable(0)
    encoder = gr.GraphEncoder(env.observation_spec["graph"], **AS_RELEASED)
    actor = gr.GraphActor(env, encoder=encoder).eval()
    return partial(gr.solve, actor, partial(_Solvable, 0), 7, samples=128)


def _by_default(problem: type[gr.GraphEnv]) -> Work:
    """Its first call is short, and only warms up."""
    train = partial(gr.train, problem, progress=False)
    calls = [partial(train, gr.PPO(frames_per_batch=64), frames=64, validations=0)]
    calls.append(partial(train, gr.PPO(), frames=30_000))
    return lambda: calls.pop(0)()


PLAIN = {problem.__name__: partial(_by_default, problem) for problem in tuned_on.PROBLEMS}
WORKS: dict[str, Callable[[], Work]] = {
    "a lazy stack of 4,096 to a batch": partial(_batch, 4096, 2, packed=False),
    "100 packed minibatches of 256": partial(_batch, 256, 100, packed=True),
    "300 single steps": partial(_batch, 1, 300, packed=False),
    "encoder with edge features": partial(_encode, SPEC, 4),
    "encoder without them": partial(_encode, gr.GraphSpec(nodes={"x": 8}), 16),
    "encoder with attention": partial(_encode, SPEC, 4, conv="gatv2"),
    "static fields, a minibatch": partial(_static, acting=False),
    "static fields, acting": partial(_static, acting=True),
    "collecting, tensorised": partial(_collect, covers.Tensorised),
    "collecting, a Python GraphEnv": partial(_collect, partial(covers.Python, 0)),
    "adding to a replay buffer": partial(_replay, adding=True),
    "sampling from it": partial(_replay, adding=False),
    "100 Controller calls, one agent": partial(_control, partial(covers.Python, 0)),
    "100 Controller calls, a swarm": partial(_control, partial(Swarm, egocentric=True)),
    "solve, with 128 samples of a Python env": _solve,
    "PPO on vertex_cover": partial(_train, "vertex_cover"),
    "PPO on swarm": partial(_train, "swarm"),
    "DQN on max_cut": partial(_train, "max_cut", warmup_frames=0),
}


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


@contextmanager
def _sides() -> Iterator[list[Callable[[str], float]]]:
    """This checkout, and then the release."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=HERE, capture_output=True, check=True)
    with ExitStack() as cleanup:
        old = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
            files.extractall(old, filter="data")
        shutil.copytree(HERE / "benchmarks/plain", old / "benchmarks/plain", dirs_exist_ok=True)
        yield [cleanup.enter_context(_side(root)) for root in (HERE, old)]


def _compare(sides: list[Callable[[str], float]], name: str, repeats: int) -> float:
    pairs = [[side(name) for side in sides] for _ in range(repeats)]
    a, b = (1000 * median(side) for side in zip(*pairs, strict=True))
    ratio, label = median(y / x for x, y in pairs), f"{name}, against {COMMIT}"
    print(f"{label:<64}{ratio:7.2f}x  ({a:,.2f} ms, {b:,.2f} ms)", flush=True)
    return ratio


def release(device: str) -> None:
    with _sides() as sides:
        for name in WORKS:
            _compare(sides, name, 5 if " on " in name else 15)


def defaults(device: str) -> None:
    """30,000 frames of each plain problem, with each side's own defaults."""
    with _sides() as sides:
        ratios = [_compare(sides, name, 1) for name in PLAIN]
    print(f"{'geometric mean':<64}{geometric_mean(ratios):7.2f}x")


@functools.lru_cache(maxsize=1)
def _warmed_up(name: str) -> Work:
    torch.manual_seed(0)
    work = (WORKS | PLAIN)[name]()
    work()
    return work


if __name__ == "__main__":
    torch.set_num_threads(1)
    for line in sys.stdin:
        print(seconds(_warmed_up(line.strip())), flush=True)
