"""The exported policy of each shipped config against its controller, on the env's own graphs.

python -m benchmarks.exported [NAME|RUN...]
A config is trained for one short batch, which gives it its scaling.
"""

import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import graphrl as gr
from graphrl.agents.schema import EnvSchema
from graphrl.cli.main import main
from graphrl.envs.vectors import vectorized
from graphrl.runs.config import env_maker, shipped
from graphrl.specs.fields import leaves, nest

STEPS = 40
SHORT = ["frames=64", "algorithm.frames_per_batch=64", "num_envs=1", "validations=0"]


def _plain(value: Any) -> np.ndarray:
    return (value.concat() if isinstance(value, gr.Ragged) else value).numpy()


def _both_forms(step: Any, schema: EnvSchema) -> tuple[gr.Observation, dict[str, np.ndarray]]:
    """A step as the controller takes it, and as the model does."""
    graph = {field.key: _plain(step[*schema.key, *field.key]) for field in schema.graph.fields}
    (group,), inputs = schema.groups, {"/".join(key): own for key, own in graph.items()}
    if group.name is None:
        return gr.Observation(nest(graph)), inputs
    agents = step[group.name][step[group.name, "mask"]]
    own = {name: agents.get(name, None) for name in ("node", "observation", "action_mask")}
    inputs |= {f"{group.name}/{name}": _plain(v) for name, v in own.items() if v is not None}
    rows, features, masks = (
        None if v is None else dict(enumerate(v.tolist())) for v in own.values()
    )
    features = features if group.observation else None
    return gr.Observation(nest(graph), rows, features=features, action_mask=masks), inputs


def compare(name: str, run: gr.Run, folder: Path) -> None:
    gr.export(run.policy, folder / "model")
    with vectorized(env_maker(run.config, "env_args"), 1) as env:
        schema, control = EnvSchema.of(env), gr.Controller(run.policy)
        env.set_seed(0)
        steps = env.rollout(STEPS, run.policy, break_when_any_done=False)[0]
    observations, inputs = zip(*(_both_forms(step, schema) for step in steps), strict=True)
    (folder / "calls").write_bytes(pickle.dumps(inputs))
    script = Path(__file__).with_name("onnx_only.py")
    subprocess.run([sys.executable, "-I", script, folder / "model", folder / "calls"], check=True)
    results, theirs = pickle.loads((folder / "calls").read_bytes())
    spent, same = [], 0
    for observation, result in zip(observations, results, strict=True):
        started = time.perf_counter()
        action = control(observation)
        spent.append(time.perf_counter() - started)
        if schema.slot_groups:
            action = [action[agent] for agent in observation.agents]
        pairs = zip(leaves({"action": action}), result.values(), strict=True)
        same += all(np.allclose(ours, own, 1e-3, 1e-4) for (_, ours), own in pairs)
    times = f"{1000 * median(spent):.2f} ms, ONNX Runtime {1000 * theirs:.2f} ms"
    print(f"{name:<22}{same} of {STEPS} equal; Controller {times}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or shipped():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(name) if Path(name).is_dir() else Path(folder, "run")
            if not path.exists() and main(["train", name, *SHORT, f"--out={path}"]):
                sys.exit(1)
            compare(name, gr.load_run(path), Path(folder))
