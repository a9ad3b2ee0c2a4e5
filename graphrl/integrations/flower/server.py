"""The server: it averages the clients' weights, validates them, and writes a run."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from graphrl.config import read_config, train_arguments
from graphrl.data.layout import Layout
from graphrl.envs.factories import parameters_of
from graphrl.envs.vector import vectorize
from graphrl.training.folder import claim
from graphrl.training.keeper import Keeper
from graphrl.training.loop import train
from graphrl.training.record import describe
from graphrl.training.runs import encoder_maker
from graphrl.training.state import Tensors, load_weights, require_same_weights, weights_of

_SECONDS_PER_ROUND = 3600
_KEPT = ("seed", "validations", "validation_episodes", "logger")

server = ServerApp()


def average(answers: Sequence[Any]) -> Tensors:
    """FedAvg, weighted by frames. Flower's own turns integers into floats."""
    first, *others = (answer["arrays"].to_torch_state_dict() for answer in answers)
    for other in others:
        require_same_weights(first, other)
    mean = aggregate_arrayrecords(list(answers), "frames").to_torch_state_dict()
    for name, value in mean.items():
        if not value.isfinite().all():
            raise FloatingPointError(f"A client sent a weight {name!r} that is not finite.")
    return {
        name: (value if first[name].is_floating_point() else value.round()).to(first[name].dtype)
        for name, value in mean.items()
    }


@server.main()
def main(grid: Grid, context: Context) -> None:
    run: Any = context.run_config
    given = train_arguments(read_config(run["config"]))
    env, validation, algorithm = given["env"], given["validation"], given["algorithm"]
    config = describe(env, validation, algorithm, given["encoder"]) | {"frames": given["frames"]}
    config |= {key: given.get(key, parameters_of(train)[key].default) for key in _KEPT}
    torch.manual_seed(config["seed"])
    with closing(vectorize(env, 1)) as sample:
        layout = Layout.of(sample)
    learner = algorithm._learner(
        layout, encoder_maker(given["encoder"], layout), torch.device("cpu")
    )
    keeper = Keeper(learner, layout, config, Path(run["out"]), validation)
    with claim(Path(run["out"]), overwrite=run["overwrite"], resume=False), closing(keeper.start()):
        for rounds_left in range(run["rounds"], 0, -1):
            if keeper.finished:
                break
            answers = _ask(grid, run["clients"], keeper, rounds_left)
            load_weights(learner, average(answers))
            metrics = [answer["metrics"] for answer in answers]
            means = {
                name: sum(values) / len(values)
                for name in ("return", "length")
                if (values := [own[name] for own in metrics if name in own])
            }
            keeper.record(sum(own["frames"] for own in metrics), means)


def _ask(grid: Grid, clients: int, keeper: Keeper, rounds_left: int) -> list[Any]:
    while len(nodes := sorted(grid.get_node_ids())) < clients:
        time.sleep(0.5)
    config, done = keeper.config, keeper.frames
    frames = (config["frames"] - done) / rounds_left
    messages = []
    for number, node in enumerate(nodes):
        order = {
            "algorithm": config["algorithm"],
            "encoder": config["encoder"],
            "seed": (config["seed"] * 1009 + 7919 * done + number) % 2**32,
            "frames": frames / len(nodes),
            "progress": [done / config["frames"], (done + frames) / config["frames"]],
        }
        arrays, text = ArrayRecord(weights_of(keeper.learner)), json.dumps(order)
        content = RecordDict({"arrays": arrays, "config": ConfigRecord({"order": text})})
        messages.append(Message(content, node, "train"))
    replies = list(grid.send_and_receive(messages, timeout=_SECONDS_PER_ROUND))
    for reply in replies:
        if reply.has_error():
            raise RuntimeError(f"A client failed: {reply.error.reason}")
    if len(replies) < len(nodes):
        raise TimeoutError(f"A client did not answer within {_SECONDS_PER_ROUND} s.")
    return [reply.content for reply in replies]
