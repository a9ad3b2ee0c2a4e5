"""The training loop of every algorithm."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch
from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from graphrl.data.files import StrPath
from graphrl.data.layout import Layout
from graphrl.data.spec_json import dump_layout
from graphrl.envs.vector import vectorize
from graphrl.training.algorithm import Algorithm
from graphrl.training.evaluation import Tally, evaluate, with_init
from graphrl.training.record import Log, check_logger, describe_encoder, describe_env
from graphrl.training.runs import (
    EncoderChoice,
    Run,
    dump_algorithm,
    encoder_maker,
    prepare_folder,
    save_checkpoint,
)


def train(
    env: Callable[..., EnvBase],
    algorithm: Algorithm,
    *,
    frames: int,
    seed: int = 0,
    out: StrPath | None = None,
    overwrite: bool = False,
    num_envs: int = 16,
    encoder: EncoderChoice = None,
    validation: Callable[..., EnvBase] | None = None,
    validations: int = 10,
    validation_episodes: int = 16,
    device: torch.device | str = "cpu",
    logger: Literal["csv", "tensorboard", "wandb"] = "csv",
    callback: Callable[[int, dict[str, float]], None] | None = None,
) -> Run:
    """Train a GNN policy, and return the run with the weights that validated best.

    Args:
        env: an env class, or a function that makes a new env.
        algorithm: the algorithm and its hyperparameters, such as ``PPO()``.
        frames: env steps to train on, rounded up to whole batches.
        seed: seeds the envs and torch's global generator.
        out: a folder for the config, metrics and checkpoints. None writes nothing.
        overwrite: replace a run that is already in ``out``.
        num_envs: how many envs collect together.
        encoder: arguments of ``GraphEncoder``, or a function from the graph spec to a module.
        validation: the env to validate on, such as one with larger graphs; by default ``env``.
        validations: how often to validate. With 0 the last weights count as the best, which
            suits an env whose episodes never end.
        validation_episodes: greedy episodes per validation, on the same instances each time.
        device: where the networks run.
        logger: ``"tensorboard"`` or ``"wandb"`` logs there as well as to CSV.
        callback: called after each batch with the frames so far and the batch's metrics.
    """
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"algorithm must be an instance such as PPO(), got {algorithm!r}.")
    if min(frames, validation_episodes) < 1 or min(validations, seed) < 0:
        raise ValueError(
            "frames and validation_episodes must be positive, and validations and seed not "
            f"negative; got {frames}, {validation_episodes}, {validations} and {seed}."
        )
    folder, device = None if out is None else Path(out), _available(device)
    check_logger(logger, folder)
    with ExitStack() as cleanup:
        torch.manual_seed(seed)
        vector = vectorize(env, num_envs)
        cleanup.callback(vector.close, raise_if_closed=False)
        layout = Layout.of(vector)
        learner = algorithm._learner(layout, encoder_maker(encoder, layout), device)
        if validation is not None:
            _require_same_layout(layout, validation)
        name, arguments = describe_env(env)
        other_name, other_arguments = describe_env(validation or env)
        config = {
            "env": name,
            "env_args": arguments,
            "validation_args": {
                key: value
                for key, value in other_arguments.items()
                if other_name == name and value != arguments.get(key)
            },
            "algorithm": dump_algorithm(algorithm),
            "encoder": describe_encoder(encoder),
            "frames": frames,
            "seed": seed,
            "num_envs": num_envs,
            "validations": validations,
            "validation_episodes": validation_episodes,
            "device": str(device),
            "logger": logger,
        }
        collector = _collector(vector, learner.explorer, algorithm, seed, device)
        cleanup.callback(collector.shutdown, close_env=False)
        if folder is not None:
            prepare_folder(folder, config, overwrite)
        log = Log(logger, folder, config)
        cleanup.callback(log.close)

        def save(checkpoint: str) -> None:
            if folder is not None:
                save_checkpoint(folder, checkpoint, learner.policy, layout, config, done)

        tally, started, saved = Tally(vector), time.monotonic(), -math.inf
        done, best_return, best_frames = 0, -math.inf, 0
        for batch in collector:
            before, done = done, done + batch.numel()
            tally.add_batch(batch)
            metrics = learner.update(batch.to(device), before / frames) | tally.take().means()
            metrics = {f"train/{key}": value for key, value in metrics.items()}
            last = done >= frames
            if validations and (
                last or done * validations // frames > before * validations // frames
            ):
                result = evaluate(
                    learner.policy, validation or env, episodes=validation_episodes, seed=seed + 1
                )
                metrics |= {f"validation/{key}": value for key, value in result.means().items()}
            score = metrics.get("validation/return", -math.inf)
            checkpoint_due = last or time.monotonic() > saved + _SECONDS_BETWEEN_SAVES
            # Until the first validation, the latest weights are the best that we know of.
            if score >= best_return and (checkpoint_due or score > -math.inf):
                best_return, best_frames = score, done
                best = copy.deepcopy(learner.policy.state_dict())
                save("best")
            if checkpoint_due:
                save("last")
                saved = time.monotonic()
            metrics["seconds"] = time.monotonic() - started
            log.write(done, metrics)
            if callback is not None:
                callback(done, metrics)
            if last:
                break
    learner.policy.load_state_dict(best)
    return Run(learner.policy, config, log.metrics, best_frames, folder)


_SECONDS_BETWEEN_SAVES = 10


def _available(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device={str(device)!r} cannot be used: {error}") from None


def _require_same_layout(layout: Layout, validation: Callable[..., EnvBase]) -> None:
    env = vectorize(validation, 1)
    env.close(raise_if_closed=False)
    if dump_layout(Layout.of(env)) != dump_layout(layout):
        raise ValueError("The validation env must have the same fields and actions as the env.")


def _collector(
    env: EnvBase, policy: Any, algorithm: Algorithm, seed: int, device: torch.device
) -> Collector:
    env = with_init(env, policy)
    env.set_seed(seed)
    home = env.device or torch.device("cpu")
    devices = {"policy_device": device, "env_device": home, "storing_device": home}
    return Collector(
        env,
        policy,
        frames_per_batch=math.ceil(algorithm.frames_per_batch / env.numel()) * env.numel(),
        track_traj_ids=False,
        trust_policy=True,
        auto_register_policy_transforms=False,
        **({} if device == home else devices),
    )
