"""A client: it trains the server's weights on its own env."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import torch
import yaml
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from graphrl.actions.env_schema import EnvSchema
from graphrl.envs.base import close
from graphrl.envs.vectorize import vectorize
from graphrl.inference.episode_stats import EpisodeStats
from graphrl.runs.loading import encoder_maker, load_algorithm
from graphrl.runs.state import capture, load_weights, restore, weights_of
from graphrl.training.collectors import local_collector
from graphrl.training.config import env_maker, read_config

client = ClientApp()


@client.query()
def introduce(message: Message, context: Context) -> Message:
    """Give the server something to order its clients by, since Flower's node ids are random."""
    own = _own_config(context)
    settings = yaml.safe_dump([own.get(key) for key in ("env", "env_args", "num_envs")])
    place: dict[str, Any] = {
        "partition": int(context.node_config.get("partition-id", 0)),
        "digest": hashlib.sha256(settings.encode()).hexdigest()[:8],
    }
    return Message(RecordDict({"place": ConfigRecord(place)}), reply_to=message)


@client.train()
def train(message: Message, context: Context) -> Message:
    answer = train_round(_own_config(context), message.content, context.state)
    return Message(answer, reply_to=message)


def _own_config(context: Context) -> dict[str, Any]:
    if "config" not in context.node_config:
        raise ValueError("""Start the SuperNode with --node-config 'config="FILE.yaml"'.""")
    return read_config(str(context.node_config["config"]))


def train_round(own: dict[str, Any], request: Any, state: Any) -> RecordDict:
    """Only weights and means go into the answer. Optimiser and replay stay in ``state``."""
    order, device = json.loads(request["config"]["order"]), torch.device(own.get("device", "cpu"))
    algorithm = load_algorithm(order["algorithm"])
    torch.manual_seed(order["seed"])
    env = vectorize(env_maker(own, "env_args"), own.get("num_envs", 16))
    try:
        env_schema, episode_stats, frames = EnvSchema.of(env), EpisodeStats(env), 0
        learner = algorithm._learner(
            env_schema, encoder_maker(order["encoder"], env_schema), device
        )
        load_weights(learner, request["arrays"].to_torch_state_dict())
        if "kept" in state:
            header = json.loads(state["header"]["json"])
            restore(learner, header, state["kept"].to_torch_state_dict())
        start, end = order["progress"]
        with local_collector(
            env, learner.explorer, algorithm.frames_per_batch, order["seed"], device
        ) as collect:
            while frames < order["frames"]:
                batch = collect()
                episode_stats.add_batch(batch)
                learner.update(batch.to(device), start + (end - start) * frames / order["frames"])
                frames += batch.numel()
    finally:
        close(env)
    header, tensors = capture(learner)
    state["header"], state["kept"] = (
        ConfigRecord({"json": json.dumps(header)}),
        ArrayRecord(tensors),
    )
    means = {k: v for k, v in episode_stats.take().means().items() if k in ("return", "length")}
    metrics = MetricRecord({"frames": frames, **means})
    return RecordDict({"arrays": ArrayRecord(weights_of(learner)), "metrics": metrics})
