"""``graphrl collect``."""

from __future__ import annotations

import math
from argparse import Namespace

import torch

from graphrl.cli.runs import open_run
from graphrl.envs.vectorize import vectorized
from graphrl.errors import InputError
from graphrl.inference.play import play, with_init
from graphrl.storage.rollouts import load_rollout, save_rollout

_ENVS = 8


def run(arguments: Namespace) -> None:
    out, seed = arguments.out, arguments.seed
    if arguments.frames < 1:
        raise InputError(f"--frames must be positive, got {arguments.frames}.")
    if out.exists() and not (arguments.append or arguments.overwrite):
        raise FileExistsError(f"{out} exists. Pass --append or --overwrite.")
    if out.exists() and arguments.append:
        seed += load_rollout(out).steps.numel()  # else the same episodes would come again
    result, make_env = open_run(arguments, arguments.overrides)
    with vectorized(make_env, _ENVS) as vector:
        env = with_init(vector, result.policy.in_keys)
        torch.manual_seed(seed)
        env.set_seed(seed)
        length = math.ceil(arguments.frames / _ENVS)
        played = play(env, result.policy, torch.full((_ENVS,), length), greedy=arguments.greedy)
        steps = torch.stack([next(played)[0].clone() for _ in range(length)], 1)
        save_rollout(out, steps, env, append=arguments.append)
    print(f"Wrote {steps.numel()} steps to {out}.")
