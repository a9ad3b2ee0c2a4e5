"""Beam search: follow the likeliest sequences of actions, in copies of a ``GraphEnv``."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from graphrl.envs.base import following_state
from graphrl.envs.vectors import VectorEnv, bare_envs, copy_of
from graphrl.inference.search.episodes import Ended, Episodes
from graphrl.policy.actor import GraphActor
from graphrl.policy.distributions import Choices
from graphrl.policy.steps import FlatSteps, call
from graphrl.policy.values import QActor
from graphrl.ragged.tensor import Ragged

_FEWEST_DRAWS, _MOST_DRAWS = 32, 256


class _Options(NamedTuple):
    """Some actions, each with the place in the beam that it goes on from."""

    parent: Tensor
    action: TensorDictBase
    log_prob: Tensor


def require_branches(single: EnvBase) -> None:
    if not isinstance(single, VectorEnv):
        raise TypeError(
            "beam copies an episode in the middle, so it needs a GraphEnv without transforms or a "
            f"step method of its own. This {type(bare_envs(single)[0]).__name__} is not one. Use "
            "samples or seconds."
        )
    copy_of(single.envs[0])


def beam_search(episodes: Episodes) -> Iterator[Ended]:
    """The beam is as wide as the vector. It ends once that many sequences are likelier than it."""
    env, vector = episodes.env, episodes.vector
    assert isinstance(vector, VectorEnv)
    state, width = env.reset(), env.numel()
    scores = torch.full((width,), -math.inf, dtype=torch.float64)
    scores[0] = 0
    finished = torch.full_like(scores, -math.inf)
    while scores.max() > finished.min():
        state, options = _options(episodes, state)
        totals = scores[options.parent] + options.log_prob
        scores, chosen = totals.sort(descending=True, stable=True)
        scores, is_live = scores[:width], scores[:width].isfinite()
        chosen = chosen[:width].where(is_live, chosen[0])  # the spare envs must act too
        parents = options.parent[chosen]
        vector.branch(parents.tolist())
        episodes.stats.branch(parents)
        step = env.step(state[parents].update(options.action[chosen]))
        yield episodes.ended_by(step, is_live)
        done = step["next", "done"].reshape(-1)
        finished = torch.cat([finished, scores[done]]).topk(width).values
        scores = scores.masked_fill(done, -math.inf)
        state = env.maybe_reset(following_state(env, step))


@torch.no_grad()
def _options(episodes: Episodes, state: TensorDictBase) -> tuple[TensorDictBase, _Options]:
    """``state`` with what the policy remembers, and at least one option for each place."""
    policy, flat = episodes.policy, FlatSteps(state.copy(), wants_log_prob=False)
    written = call(policy, flat, explore=False).steps
    if (options := _by_probability(episodes, flat)) is not None:
        return written, options
    draws = [written.select(*episodes.env.action_keys)]
    for _ in range(min(max(4 * len(state), _FEWEST_DRAWS), _MOST_DRAWS)):
        flat.steps = state.copy()  # the graphs stay encoded
        draws.append(call(policy, flat, explore=True).steps.select(*episodes.env.action_keys))
    return written, _by_frequency(torch.stack(draws))


def _by_probability(episodes: Episodes, flat: FlatSteps) -> _Options | None:
    """All options with their probabilities, if one of our networks makes one discrete choice."""
    policy = episodes.policy
    if not isinstance(policy, GraphActor | QActor) or episodes.env.action_keys != ["action"]:
        return None
    network = policy.network
    if isinstance(policy, GraphActor):
        distribution = policy.distribution(flat)
    else:
        distribution = network.distribution(flat.agents(network.trunk), flat.encoded(network.trunk))
    ((part, choice),) = distribution.independent.items()
    if not (part.is_one_choice and isinstance(choice.distribution, Choices)):
        return None
    legal = choice.distribution.options
    action = legal.action.cpu().view(-1, *part.spec.shape).to(part.spec.dtype)
    log_prob = choice.distribution.log_probs.cpu()
    return _Options(
        legal.choices.segment_ids.cpu(), TensorDict(action=action, batch_size=len(action)), log_prob
    )


def _by_frequency(draws: TensorDictBase) -> _Options:
    """The distinct actions among ``[draws, width]``."""
    count, width = draws.shape
    listed = draws.reshape(-1)
    columns = [v.to_list() if isinstance(v, Ragged) else v for v in listed.values(True, True)]
    rows_by_content: dict[object, list[int]] = defaultdict(list)
    for row, parts in enumerate(zip(*columns, strict=True)):
        rows_by_content[row % width, repr([part.tolist() for part in parts])].append(row)
    first = torch.tensor([rows[0] for rows in rows_by_content.values()])
    shares = torch.tensor([len(rows) / count for rows in rows_by_content.values()])
    return _Options(first % width, listed[first], shares.log())
