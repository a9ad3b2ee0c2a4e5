"""All the legal actions of one step, for a tree search."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice, product

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from graphrl.agents.core import ActionPart, AgentRows, DiscretePart
from graphrl.agents.schema import EnvSchema

MOST_ACTIONS = 100_000

Entries = dict[NestedKey, Tensor]
"""One action, as a step holds it."""


def all_actions(env_schema: EnvSchema, step: TensorDictBase) -> TensorDictBase:
    if step.ndim:
        raise ValueError(
            f"Each step has its own legal actions, and these are {list(step.shape)} steps. Pass "
            "one of them, as in all_actions(steps[0])."
        )
    for part in (part for group in env_schema.groups for part in group.parts):
        if not isinstance(part, DiscretePart):
            raise ValueError(
                f"The values of {part.label!r}, a {type(part.declared).__name__}, cannot be "
                "listed. Draw some with gr.RandomPolicy or an actor."
            )
    graphs, by_group = env_schema.read_graphs(step), []
    for group in env_schema.groups:
        agents = AgentRows.from_steps(step, graphs, group)
        completions = () if step.get("done", False) else _completions(agents, group.parts)
        actions = list(islice(completions, MOST_ACTIONS + 1))
        by_group.append(_stacked(actions, agents))
    _require_few(math.prod(map(len, by_group)))
    places = torch.tensor(
        list(product(*(range(len(each)) for each in by_group))), dtype=torch.int64
    )
    joint = TensorDict({}, [len(places)], step.device)
    for actions, chosen in zip(by_group, places.view(len(joint), len(by_group)).T, strict=True):
        joint.update(actions[chosen])
    return joint


def _stacked(actions: Sequence[Entries], agents: AgentRows) -> TensorDict:
    stacked = {}
    for part in agents.group.parts:
        key, shape = agents.group.key("action", *part.path), (*agents.shape, *part.spec.shape)
        none = torch.zeros(0, *shape, dtype=part.spec.dtype, device=agents.seats.device)
        stacked[key] = torch.stack([action[key] for action in actions]) if actions else none
    return TensorDict(stacked, [len(actions)])


def _completions(agents: AgentRows, parts: Sequence[ActionPart]) -> Iterator[Entries]:
    """Each way to choose the remaining ``parts``. An agent that waits or has passed adds none."""
    if not parts:
        yield {}
        return
    part, *later = parts
    assert isinstance(part, DiscretePart)
    options, components = part.options(agents), part.spec.shape.numel()
    chooses = (agents.acts & ~part.is_skipped(agents)).repeat_interleave(components).tolist()
    listed = [row.tolist() for row in options.action.split(options.choices.lengths.tolist())]
    choices = [row if real else row[:1] or [0] for row, real in zip(listed, chooses, strict=True)]
    _require_few(math.prod(map(len, choices)))
    for values in product(*choices):
        flat = torch.tensor(values, dtype=torch.int64, device=agents.graphs.device)
        entry = {agents.group.key("action", *part.path): part.place(agents, flat)}
        for rest in _completions(part.seen_by_later(agents, flat), later):
            yield entry | rest


def _require_few(count: int) -> None:
    if count > MOST_ACTIONS:
        raise ValueError(
            f"This step has more than {MOST_ACTIONS:,} legal actions, too many to list. Draw some "
            "with gr.RandomPolicy or an actor."
        )
