"""A client: it trains the server's weights on its own env."""

from __future__ import annotations

import hashlib
import json
import math
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import torch
import yaml
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from graphrl.algorithms.base import Algorithm
from graphrl.algorithms.imitation import Imitation
from graphrl.envs.digest import digest_of_state
from graphrl.envs.instances import Split
from graphrl.errors import InputError
from graphrl.runs.checkpoint import NetworkForm, capture, load_weights, restore, weights_of
from graphrl.runs.config import env_maker, fixed_argument, instances_argument, read_config
from graphrl.runs.names import algorithm_class, load_algorithm, names_code, require_same_class
from graphrl.runs.train_config import TrainConfig
from graphrl.training.sharing import InstanceShare
from graphrl.training.trainer import Trainer, frames_in

_MOST_SEARCHED = 2000

client = ClientApp()


@client.query()
def introduce(message: Message, context: Context) -> Message:
    """Give the server something to order its clients by, since Flower's node ids are random."""
    client_config = _read_client_config(context)
    keys = ["env", "env_args", "num_envs"]
    if client_config.get("instances") is not None:
        keys.append("instances")
    settings = yaml.safe_dump([client_config.get(key) for key in keys])
    partition = int(context.node_config.get("partition-id", 0))
    digest = hashlib.sha256(settings.encode()).hexdigest()[:8]
    place = ConfigRecord({"partition": partition, "digest": digest})
    return Message(RecordDict({"place": place}), reply_to=message)


@client.train()
def train(message: Message, context: Context) -> Message:
    share = int(context.node_config.get("share", 0)), int(context.node_config.get("shares", 1))
    answer = train_round(_read_client_config(context), message.content, context.state, share)
    return Message(answer, reply_to=message)


def _read_client_config(context: Context) -> dict[str, Any]:
    if "config" not in context.node_config:
        raise ValueError("""Start the SuperNode with --node-config 'config="FILE.yaml"'.""")
    return read_config(str(context.node_config["config"]))


def _ordered_algorithm(section: dict[str, Any], client_config: dict[str, Any]) -> Algorithm:
    """The server gives the settings, but a client opens only what its own config names."""
    if not names_code(section):
        kind = algorithm_class(section)
    elif names_code(client_config.get("algorithm")):
        kind = algorithm_class(client_config["algorithm"])
        require_same_class(section, kind)
    else:
        raise ValueError(
            f"The server asks for the algorithm {section['name']!r}. To allow its code, name it "
            "in this client's config too."
        )
    if issubclass(kind, Imitation):
        sources = [key for key in ("expert", "rollout") if section.get(key) is not None]
        section = section | {
            key: (client_config.get("algorithm") or {}).get(key) for key in sources
        }
    return load_algorithm(section, kind)


def _without_held_out(config: TrainConfig, digests: list[str]) -> TrainConfig:
    """``config`` with its instances read, less those on which the server validates."""
    source = config.source("instances")
    if source is not None and digests:
        if all(digest_of_state(one) in digests for one in islice(source.stream(0), _MOST_SEARCHED)):
            raise InputError(
                "The server holds all of this client's instances out for validation. Give the "
                "server validation_instances."
            )
        source = Split(source, digests)
    return replace(config, instances=source)


def _moments_to_send(trainer: Trainer) -> ArrayRecord:
    """The mean stands in for the lowest and the highest value, which are rows of the data."""
    return ArrayRecord(
        {
            name: torch.stack([count, mean, deviation, mean, mean])
            for name, (count, mean, deviation, _, _) in trainer.normalizer.pending.items()
        }
    )


def train_round(
    client_config: dict[str, Any],
    request: RecordDict,
    state: RecordDict,
    share: tuple[int, int] = (0, 1),
) -> RecordDict:
    """Only weights, means and the features' moments are sent. Optimiser and replay stay here.

    The scaling stays the server's for the whole round, so that the weights can be averaged. An
    order of no frames asks only for moments. ``share`` is this client's number among those that
    have the same instances, and their count.
    """
    order = json.loads(str(request.config_records["config"]["order"]))
    config = TrainConfig(
        env=env_maker(client_config, "env_args"),
        algorithm=_ordered_algorithm(order["algorithm"], client_config),
        encoder=order["encoder"],
        normalize=order.get("normalize", False),
        instances=instances_argument(client_config, "instances"),
        fixed=fixed_argument(client_config),
        frames=max(math.ceil(order["frames"]), 1),
        seed=order["seed"],
        validations=0,  # the server validates
        **{key: client_config[key] for key in ("num_envs", "device") if key in client_config},
    )
    config = _without_held_out(config, order.get("held_out", []))
    (start, end), frames = order["progress"], 0
    with ExitStack() as cleanup:
        trainer = Trainer(config, cleanup, form=NetworkForm(*order["form"]))
        learner = trainer.learner
        load_weights(learner, request.array_records["arrays"].to_torch_state_dict())
        trainer.share = InstanceShare(config.seed, *share)
        if "kept" in state:
            trainer.share.advance(cast(int, state.config_records["header"]["instances_drawn"]))
            values = json.loads(str(state.config_records["header"]["json"]))
            restore(learner, values, state.array_records["kept"].to_torch_state_dict())
        trainer.start(config.seed)
        if not order["frames"]:
            trainer.collect()
            return RecordDict({"moments": _moments_to_send(trainer)})
        while frames < order["frames"]:
            batch = trainer.collect()
            trainer.learn(batch, start + (end - start) * frames / order["frames"])
            frames += frames_in(batch)
    values, tensors = capture(learner)
    state["header"] = ConfigRecord(
        {"json": json.dumps(values), "instances_drawn": trainer.share.drawn}
    )
    state["kept"] = ArrayRecord(tensors)
    ended = trainer.episode_stats.take().means()
    metrics = MetricRecord({"frames": frames})
    metrics.update({name: ended[name] for name in ("return", "length") if name in ended})
    answer = RecordDict({"arrays": ArrayRecord(weights_of(learner)), "metrics": metrics})
    if trainer.normalizer.pending:
        answer["moments"] = _moments_to_send(trainer)
    return answer
