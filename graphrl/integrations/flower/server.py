"""The server: it averages the clients' weights, validates them, and writes a run."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from flwr.app import DEFAULT_TTL, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from graphrl.envs.instances import Split
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.errors import InputError
from graphrl.policy.inputs import while_training
from graphrl.runs.checkpoint import Tensors, load_weights, require_same_weights, weights_of
from graphrl.runs.config import read_config, train_arguments
from graphrl.runs.folder import lock_run
from graphrl.runs.train_config import TrainConfig, with_held_out, with_instances
from graphrl.runs.warm_start import with_warm_start
from graphrl.training.normalizer import Normalizer
from graphrl.training.tracker import RunTracker
from graphrl.training.trainer import Trainer

# The server collects nothing, so it neither uses nor records these.
_OF_CLIENTS = ("num_envs", "device", "workers", "backend", "address")

server = ServerApp()


def require_federable(settings: Mapping[str, object]) -> None:
    if settings.get("seconds") is not None or settings.get("frames") is None:
        raise InputError(
            "Federated rounds are shared out by frames, so give frames and not seconds."
        )
    if settings.get("patience") is not None:
        raise InputError("A federated run plays all its rounds, so leave patience out.")
    if settings.get("self_play") or getattr(settings.get("algorithm"), "limits", None):
        raise InputError(
            "Federated clients keep no pool or multipliers, so leave self_play and limits out."
        )
    if settings.get("learners", 1) != 1:
        raise InputError("Each federated client is one learner, so leave learners out.")


class Clients:
    """The connected clients, in an order that is the same in every run.

    Attributes:
        held_out: the digests of the instances that they must leave to validation.
    """

    def __init__(self, grid: Grid, count: int, timeout: float) -> None:
        if isinstance(timeout, str) or not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}.")
        self._grid, self._count, self._timeout = grid, count, timeout
        self.held_out: list[str] = []
        self._places: dict[int, tuple[int, str]] = {}

    def wait(self) -> list[int]:
        """Their node ids, once enough have come."""
        deadline = time.monotonic() + self._timeout
        while len(nodes := list(self._grid.get_node_ids())) < self._count:
            if time.monotonic() > deadline:
                raise self._late(f"{len(nodes)} of {self._count} clients connected")
            time.sleep(0.5)
        if new := {node: RecordDict() for node in nodes if node not in self._places}:
            for node, answer in zip(new, self.ask("query", new), strict=True):
                place = answer.config_records["place"]
                self._places[node] = cast(int, place["partition"]), cast(str, place["digest"])
        # Clients that tie have the same settings, so either may take either seed.
        return sorted(nodes, key=lambda node: (self._places[node], node))

    def ask(self, kind: str, requests: dict[int, RecordDict]) -> list[RecordDict]:
        """The answers in the order of ``requests``, whichever came first."""
        ttl = self._timeout + DEFAULT_TTL  # an expired message would look like a failed client
        messages = [Message(content, node, kind, ttl=ttl) for node, content in requests.items()]
        answers = {}
        for reply in self._grid.send_and_receive(messages, timeout=self._timeout):
            if reply.has_error():
                raise RuntimeError(f"A client failed: {reply.error.reason}")
            answers[reply.metadata.src_node_id] = reply.content
        if len(answers) < len(requests):
            raise self._late(f"{len(answers)} of {len(requests)} clients answered")
        return [answers[node] for node in requests]

    def _late(self, what: str) -> TimeoutError:
        return TimeoutError(
            f"Only {what} within {self._timeout:g} s. To wait longer, raise --timeout, or timeout "
            "in the run config."
        )


def average(answers: Sequence[RecordDict]) -> Tensors:
    """FedAvg, weighted by frames. Flower's own turns integers into floats."""
    first, *others = (answer.array_records["arrays"].to_torch_state_dict() for answer in answers)
    for other in others:
        require_same_weights(first, other)
    weights = [RecordDict({key: sent[key] for key in ("arrays", "metrics")}) for sent in answers]
    mean = aggregate_arrayrecords(weights, "frames").to_torch_state_dict()
    for name, value in mean.items():
        if not value.isfinite().all():
            raise FloatingPointError(f"A client sent a weight {name!r} that is not finite.")
    return {
        name: (value if first[name].is_floating_point() else value.round()).to(first[name].dtype)
        for name, value in mean.items()
    }


@server.main()
def main(grid: Grid, context: Context) -> None:
    run: Mapping[str, Any] = context.run_config  # the app's pyproject.toml gives the types
    clients = Clients(grid, run["clients"], run["timeout"])
    arguments = train_arguments(read_config(run["config"]))
    require_federable(arguments)
    out = Path(run["out"]).expanduser()
    config = TrainConfig(**{k: v for k, v in arguments.items() if k not in _OF_CLIENTS}, out=out)
    config = with_held_out(with_instances(with_warm_start(config)))
    if isinstance(config.instances, Split):
        clients.held_out = list(config.instances.digests)
    with ExitStack() as cleanup:
        trainer = Trainer(replace(config, num_envs=1), cleanup)
    tracker = RunTracker(config, trainer)
    for key in _OF_CLIENTS:
        tracker.record.config.pop(key, None)
    with lock_run(out, overwrite=run["overwrite"], resume=False), while_training():
        clients.wait()  # before an earlier run is overwritten
        with closing(tracker.start()) as log:
            if trainer.normalizer.is_used:
                _add_moments(trainer.normalizer, _order_training(clients, tracker, 0))
                trainer.normalizer.calibrate()
            for rounds_left in range(run["rounds"], 0, -1):
                if tracker.finished:
                    break
                metrics = _play_round(clients, tracker, trainer.normalizer, rounds_left)
                if tracker.validation_is_due:
                    metrics |= tracker.validate()
                log.write(tracker.progress.frames, metrics | {"seconds": tracker.progress.seconds})
                if tracker.save_is_due:
                    tracker.save()
        tracker.warn_if_nothing_learned()


def _order_training(clients: Clients, tracker: RunTracker, frames: float) -> list[RecordDict]:
    """Have the clients train on ``frames`` in all, and return their answers."""
    nodes, config, done = clients.wait(), tracker.record.config, tracker.progress.frames
    requests = {}
    for number, node in enumerate(nodes):
        order = {
            **{key: config[key] for key in ("algorithm", "encoder", "normalize")},
            "seed": (config["seed"] * 1009 + 7919 * done + number) % SEED_LIMIT,
            "frames": frames / len(nodes),
            "held_out": clients.held_out,
            "form": tracker.record.form,
            "progress": [done / config["frames"], (done + frames) / config["frames"]],
        }
        arrays, text = ArrayRecord(weights_of(tracker.learner)), json.dumps(order)
        requests[node] = RecordDict({"arrays": arrays, "config": ConfigRecord({"order": text})})
    return clients.ask("train", requests)


def _add_moments(normalizer: Normalizer, answers: list[RecordDict]) -> None:
    for answer in answers:
        moments = answer.array_records.get("moments", ArrayRecord()).to_torch_state_dict()
        if not all(field.isfinite().all() for field in moments.values()):
            raise FloatingPointError("A client sent moments of its features that are not finite.")
        normalizer.add(moments)


def _play_round(
    clients: Clients, tracker: RunTracker, normalizer: Normalizer, rounds_left: int
) -> dict[str, float]:
    """Average the weights that the clients train, and return the means of their episodes."""
    normalizer.update()
    statistics = normalizer.statistics()
    frames = (tracker.record.config["frames"] - tracker.progress.frames) / rounds_left
    answers = _order_training(clients, tracker, frames)
    load_weights(tracker.learner, average(answers))
    normalizer.write(statistics)  # which averaging has rounded
    _add_moments(normalizer, answers)
    reports = [cast(Mapping[str, float], answer["metrics"]) for answer in answers]
    tracker.advance(sum(int(report["frames"]) for report in reports))
    return {
        f"train/{name}": sum(values) / len(values)
        for name in ("return", "length")
        if (values := [report[name] for report in reports if name in report])
    }
