"""Without a simulator: an env that is only its specs, and logged transitions as steps."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import islice
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
import torch
from tensordict import NonTensorData, TensorDictBase

from graphrl.agents.as_json import SCHEMA_KEY, schema_as_text, schema_from_text
from graphrl.envs.declaration import Declaration, arguments_of
from graphrl.envs.episode import EpisodeReader, Slots
from graphrl.envs.graph_env import GraphEnv, gather, gather_rewards
from graphrl.envs.plain_actions import PlainActions, actions_by_agent, write_actions
from graphrl.envs.protocol import Agents, Observation, Outcome
from graphrl.errors import InputError
from graphrl.ragged.tensor import Ragged, deduplicate
from graphrl.specs.graph import BaseGraphSpec
from graphrl.specs.leaves import AgentId
from graphrl.specs.validation import GraphError

_READ_AT_ONCE = 1024


class EnvSpecs(GraphEnv):
    """An env without a simulator, for all that reads only an env's specs.

    It takes the arguments of :class:`GraphEnv`.

    Examples:
        >>> specs = gr.EnvSpecs(gr.GraphSpec(nodes={"x": 4}), action=gr.SelectNode())
        >>> actor, q = gr.GraphActor(specs), gr.GraphQ(specs)
    """

    def _refuse(self, action: object = None) -> NoReturn:
        raise InputError("This env has only specs, and cannot be played. Pass the real env.")

    new_episode = observe = act = _refuse

    @staticmethod
    def from_schema_text(schema: str) -> EnvSpecs:
        """The env of steps with this ``"schema"`` entry, with one slot for each group."""
        env_schema = schema_from_text(schema)
        return EnvSpecs(env_schema.spec, **arguments_of(env_schema))


class _Transition(NamedTuple):
    """One that has been read, but not yet checked."""

    before: EpisodeReader
    actions: PlainActions
    after: EpisodeReader


def from_transitions(
    transitions: Iterable[Sequence[Any]],
    spec: BaseGraphSpec,
    *,
    action: object = None,
    agents: Agents | Mapping[str, Agents] | None = None,
    extras: Mapping[str, object] | None = None,
) -> TensorDictBase:
    """Packed steps from a log, with all the checks that an env would make.

    Args:
        transitions: each is ``(graph, action, reward, next graph, done)``, or ends in
            ``terminated, truncated``. A graph is an :class:`Observation`, or for a single agent
            just a dict, PyG data or a NetworkX graph. The action is as ``act`` would get it, and
            the others are as in an :class:`Outcome`. An episode is truncated wherever a transition
            does not start from the next graph of the one before.
        spec: the graph's spec. It and the other arguments are those of a :class:`GraphEnv`.

    Returns:
        Steps of batch size ``[transitions]``. Their entry ``"schema"`` describes the env, so that
        :func:`train`, :func:`save_rollout` and :class:`RolloutDataset` need none.

    Examples:
        >>> graph = {"x": [0.2, 0.9], "edge_index": [[0], [1]]}
        >>> spec = gr.GraphSpec(nodes={"x": 1})
        >>> steps = gr.from_transitions([(graph, 1, 0.9, None, True)], spec, action=gr.SelectNode())
        >>> steps["action"]
        tensor([1])
    """
    declared = Declaration(spec, action, agents, extras, None)
    if SCHEMA_KEY in declared.observed.keys():
        raise InputError(f"{SCHEMA_KEY!r} cannot name a group or an extra here: the name is taken.")
    read, pieces = _read_each(transitions, declared), []
    while chunk := list(islice(read, _READ_AT_ONCE)):
        try:
            pieces.append(_as_steps(chunk))
        except GraphError as error:
            raise _fault(len(pieces) * _READ_AT_ONCE + error.graph, error.fault) from None
    if not pieces:
        raise InputError("There are no transitions.")
    steps = cast(TensorDictBase, torch.cat(pieces)).refine_names("time")
    return steps.set(SCHEMA_KEY, NonTensorData(schema_as_text(declared.env_schema), steps.shape))


def _fault(number: int, fault: object) -> InputError:
    return InputError(f"Transition {number}: {fault}")


def _read_each(
    transitions: Iterable[Sequence[Any]], declared: Declaration
) -> Iterator[_Transition]:
    """An episode goes on where a transition starts from the end of the one before.

    Elsewhere it is cut off, so that no return or memory runs on into another.
    """
    last: _Transition | None = None
    gaps = []
    for number, transition in enumerate(transitions):
        try:
            seen, action, outcome, following = _parts_of(transition, declared)
            before = EpisodeReader(declared)
            before.read_start(seen)
            if last is not None and not last.after.ending.done:
                if _goes_on(last, before):
                    last.after.masks = before.masks  # a log may have them for the start alone
                    before = last.after.before_next_step()
                else:
                    last.after.cut_off()
                    gaps.append(number)
            actions, after = actions_by_agent(action, before), before.before_next_step()
            after.read_step(outcome, lambda: following, at_limit=False)  # noqa: B023
        except (ValueError, TypeError) as error:
            raise _fault(number, error) from error
        if last is not None:
            yield last
        last = _Transition(before, actions, after)
    if last is not None:
        yield last
    if gaps:
        warnings.warn(
            f"{len(gaps):,} transitions, such as number {gaps[0]}, do not start from the next "
            "graph and agents of the one before, which therefore counts as truncated. Returns and "
            "memory need whole episodes in order.",
            stacklevel=3,
        )


def _goes_on(last: _Transition, start: EpisodeReader) -> bool:
    """Up to rounding. An agent that has just ended may be listed or not."""
    end = last.after
    if not all(_are_close(rows, start.graph[key]) for key, rows in end.graph.items()):
        return False
    for name, slots in end.slots.items():
        ended = last.before.slots[name].alive.keys() - slots.alive.keys()
        ours, theirs = (_by_agent(each, ended) for each in (slots, start.slots[name]))
        if ours.keys() != theirs.keys() or not all(_are_close(ours[a], theirs[a]) for a in ours):
            return False
    return True


def _by_agent(slots: Slots, without: Set[AgentId]) -> dict[AgentId, np.ndarray]:
    """All that is observed of each agent, as one row."""
    tables = [*slots.features.values(), *slots.masks.values()]
    return {
        agent: np.hstack([node, agent in slots.acting, *(table[row].ravel() for table in tables)])
        for row, (agent, node) in enumerate(zip(slots.present, slots.nodes, strict=True))
        if agent not in without
    }


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    return bool((first == second).all() or np.allclose(first, second, rtol=0, atol=1e-5))


def _parts_of(
    transition: Sequence[Any], declared: Declaration
) -> tuple[Observation, object, Outcome, Observation]:
    if not isinstance(transition, Sequence) or len(transition) not in (5, 6):
        raise ValueError(
            f"expected (graph, action, reward, next graph, done), got {transition!r:.80}."
        )
    graph, action, reward, following, *ends = transition
    if reward is None and not declared.agents:
        raise ValueError("its reward is None. If it earned nothing, pass 0.")
    seen, then = (g if isinstance(g, Observation) else Observation(g) for g in (graph, following))
    return seen, action, Outcome(reward, *ends), then


def _as_steps(chunk: Sequence[_Transition]) -> TensorDictBase:
    befores, actions, afters = zip(*chunk, strict=True)
    batch_size, key = torch.Size([len(chunk)]), befores[0].declared.env_schema.key
    observed = gather(befores, batch_size)
    observed.require_options()
    steps = observed.as_step(key, None, {})
    write_actions(steps, observed, actions)
    try:
        following = gather(afters, batch_size)
    except GraphError as error:
        raise GraphError(f"in its next graph, {error.fault}", error.graph) from None
    rewards = gather_rewards(afters, np.ones(len(chunk), bool), batch_size)
    steps.set("next", following.as_step(key, None, rewards))
    return steps.apply(lambda leaf: deduplicate(leaf) if isinstance(leaf, Ragged) else leaf)
