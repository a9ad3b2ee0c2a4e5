"""A Gymnasium env as a graph env."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Binary, TensorSpec

from graphrl.agents.selection import SelectionPart
from graphrl.envs.declaration import as_dicts
from graphrl.envs.protocol import Observation, Outcome
from graphrl.envs.python.adapter import BareStep
from graphrl.envs.python.env import GraphEnv
from graphrl.integrations.gymnasium.actions import (
    RowActions,
    assemble,
    row_actions,
    split_by_part,
    to_member,
)
from graphrl.integrations.gymnasium.observations import ObservedGraph, SpaceReader, SpecReader
from graphrl.integrations.masks import find_mask, mask_method, mask_table, require_all_allowed
from graphrl.integrations.spaces import (
    OLD_GYM,
    ArraySpace,
    Space,
    filler,
    gymnasium,
    pick,
    require_gymnasium,
    spaces,
    to_space,
    to_spec,
)
from graphrl.integrations.wrapper import Info, Wrapper
from graphrl.specs.actions import After, PerRow, Selection, without_after
from graphrl.specs.convert import to_arrays
from graphrl.specs.fields import EDGE, NODE, Field, GraphSchema, Key, RowType, leaves, nest
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, HeteroGraphSpec, schema_of


def from_gymnasium(
    env: gymnasium.Env[Any, Any],
    *,
    spec: BaseGraphSpec | None = None,
    action: object = None,
    extras: Sequence[str] = (),
    graph: Callable[[Any], object] | None = None,
    mask: Callable[[Any, Info], object] | None = None,
    env_action: Callable[[Any, Any], object] | None = None,
    legal: bool | Collection[str] = True,
) -> GraphEnv:
    """Wrap a Gymnasium env.

    A ``spaces.Graph`` gives the fields ``x`` and ``edge_attr``. Other entries of a ``Dict`` or
    ``Tuple`` around it become context, and text becomes extras. If there is no graph, one node
    holds the observation. An ``"action_mask"`` in the observation or in ``info`` is obeyed, and so
    is a method ``action_masks()``. A mask has the form that ``action_space.sample`` takes, or is
    one row of flags.

    Args:
        env: the env. ``set_seed`` seeds its next reset, modulo 2**31.
        spec: the graph's spec, for an env that returns PyG or NetworkX graphs. NetworkX
            attributes are read by the spec's names, and undirected edges go both ways.
        action: ``SelectNode()`` or ``SelectEdge()`` if the env's action is a row of the graph,
            ``PerNode`` or ``PerEdge``, or a dict or tuple of parts for a ``Dict`` or ``Tuple``
            space. By default the action follows ``action_space``. An optional selection passes
            with the last allowed action that selects nothing, or with -1 if the space starts there.
        extras: keys of ``info`` to log and evaluate. Each is one number, and its last value in an
            episode counts.
        graph: a function from the env's observation, such as an adjacency matrix, to a graph that
            fits ``spec``: a dict of arrays, a PyG graph or a NetworkX graph.
        mask: for a mask in another place or form, a function from the observation and ``info`` to
            the mask, or to None if all is allowed.
        env_action: for an ``action`` that ``action_space`` writes in another way, a function from
            the action, as the ``act`` of a ``GraphEnv`` gets it, and the observation to what the
            env's ``step`` takes. ``mask`` is then about ``action``: for a selection, a flag for
            each node or edge, and a last one for a pass.
        legal: which selections get a boolean field of the graph for the env's mask: all, none,
            or the parts of these names. One that names a field with its own ``mask=`` uses that.

    Returns:
        A :class:`GraphEnv` with a single agent, which steps ``env``.

    Examples:
        >>> import gymnasium
        >>> env = gr.from_gymnasium(gymnasium.make("CartPole-v1"))
        >>> env.reset()["graph", "x"].shape  # one node holds the observation
        torch.Size([1, 4])
    """
    if isinstance(env, type | str) or not hasattr(env, "action_space"):
        raise TypeError(f"Expected an instance of a Gymnasium env, got {env!r}.")
    if callable(env.action_space):
        raise TypeError("This env has an action space for each agent. Use from_pettingzoo.")
    require_gymnasium(env.action_space)
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise TypeError("Expected one env, got a vector env. gr.train and gr.vectorize batch it.")
    if graph is not None and spec is None:
        raise ValueError("graph= is a function of the observation, and needs spec= beside it.")
    if env_action is not None and action is None:
        raise ValueError("env_action= translates the action that action= declares. Pass both.")
    reader = SpaceReader(env.observation_space) if spec is None else SpecReader(spec, graph)
    if action is None:
        action = to_spec(env.action_space, action=True)
    return GymnasiumAdapter(env, reader, action, extras, mask, env_action, legal)


class GymnasiumAdapter(Wrapper):
    """Keeps the env's latest observation, and what its actions mean on that."""

    _advice_on_old_api = OLD_GYM

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        reader: SpaceReader | SpecReader,
        action: object,
        extras: Sequence[str],
        mask: Callable[[Any, Info], object] | None,
        env_action: Callable[[Any, Any], object] | None,
        legal: bool | Collection[str],
    ) -> None:
        parts = {tuple(map(str, path)): part for path, part in leaves(as_dicts(action)[0])}
        if isinstance(reader, SpaceReader) and reader.graph is None:
            if any(isinstance(part, Selection | PerRow) for part in parts.values()):
                raise ValueError(
                    "action= is about nodes or edges, and observation_space has no spaces.Graph. "
                    "For an env that returns PyG or NetworkX graphs, pass spec=GraphSpec(...)."
                )
        spec, parts = _with_legal_fields(reader.spec, parts, legal)
        super().__init__(env, spec, extras, texts=reader.texts, action=nest(parts))
        self._reader, self._observed_schema = reader, schema_of(reader.spec)
        self._users_action, self._users_mask, self._env_action = action, mask, env_action
        (group,) = self.env_schema.groups
        self._parts = nest({part.path: part for part in group.parts})
        self._selections = [part for part in group.parts if isinstance(part, SelectionPart)]
        self._mask_spaces = {
            p.path: to_space(p.spec) for p in group.parts if p.kind == "categorical"
        }
        self._has_warned_of_strays = False

        self._seen: object = None
        self._info: Info = {}
        self._first, self._terminated = True, False
        self._space: Space | None = None
        self._row_actions: dict[Key, RowActions] = {}

    def new_episode(self) -> None:
        self._seen, self._info = self._reset_inner()
        self._first, self._terminated = True, False
        self._logged.clear()
        self._logged.read(self._info)

    def observe(self) -> Observation:
        if self._seen is None and self._terminated:
            texts = dict.fromkeys(self._reader.texts, "")
            return Observation(None, extras=texts | self._logged.values())
        observed = self._read_graph(hidden=())
        # Nobody acts after a termination, and many envs have no proper mask for that state.
        mask = None if self._terminated else self._read_mask(observed)
        return self._observation(observed, mask, hidden=())

    def act(self, action: object) -> Outcome:
        result = self._step_inner(self.bare_action(action))
        self._seen, reward, terminated, truncated, self._info = result
        if isinstance(reward, list | tuple) and len(reward) > 1:
            raise ValueError(
                f"The env gave {len(reward)} rewards, and from_gymnasium takes one agent. Wrap an "
                "env with several as a PettingZoo ParallelEnv, and use from_pettingzoo."
            )
        self._first, self._terminated = False, bool(terminated)
        self._logged.read(self._info)
        if terminated or truncated:
            self._logged.end_episode()
        return Outcome(reward, self._terminated, bool(truncated))

    def read_bare(self, step: BareStep, hidden: Collection[str]) -> Observation:
        self._seen, self._info = step.seen, step.info or {}
        self._first, self._terminated = step.first, False
        observed = self._read_graph(hidden)
        mask = self._read_mask(observed)
        if step.info is None and mask is None:
            self._ask_for_info()
        return self._observation(observed, mask, hidden)

    def bare_action(self, action: object) -> object:
        values: dict[Key, object] = {}
        for part, space, _ in split_by_part(self._parts, self._space, None):
            value, rows = pick(action, part.path), self._row_actions.get(part.path)
            if value is None:  # a pass, or a part that an earlier pass skips
                values[part.path] = rows.passing[0] if rows and rows.passing else filler(space)
            elif rows is not None:
                values[part.path] = rows.actions[value]
            else:
                values[part.path] = to_member(space, part, value)
        if self._env_action is not None:
            return self._env_action(_nested_like(self._users_action, values), self._seen)
        return assemble(self._space, nest(values))

    def _read_graph(self, hidden: Collection[str]) -> ObservedGraph:
        if self._seen is None:
            raise ValueError(
                "The observation is None, which only a terminated step may give. A truncated step "
                "needs a real one, because its value stands for the rest of the episode."
            )
        # Read each time, as the env may give each graph a space of its own size.
        self._space = self.env.action_space if self._env_action is None else None
        return self._reader(self._seen, hidden)

    def _read_mask(self, observed: ObservedGraph) -> object:
        if self._users_mask is not None:
            return self._users_mask(self._seen, self._info)
        mask = find_mask(self._info) if observed.mask is None else observed.mask
        if mask is None:
            method = mask_method(self.env)
            mask = method() if callable(method) else method
        has_standard_mask = isinstance(self._space, ArraySpace | spaces.Dict | spaces.Tuple)
        if mask is not None and not has_standard_mask:
            why = f"The action_space {self._space} has no standard mask"
            if self._env_action is not None:
                why = "With env_action=, a mask must be about action= and not about action_space"
            raise ValueError(
                f"The env gives an action mask. {why}. Pass mask=, a function of the observation "
                "and info. For a selection it returns a flag for each node or edge, in order."
            )
        return mask

    def _observation(
        self, observed: ObservedGraph, mask: object, hidden: Collection[str]
    ) -> Observation:
        schema = self._observed_schema.without(hidden)
        graph: dict[Key, Any] = dict(observed.fields)
        if self._selections:
            graph = to_arrays(schema, nest(graph))
        masks = {}
        for part, space, part_mask in split_by_part(self._parts, self._space, mask):
            if isinstance(part, SelectionPart):
                labels = observed.labels.get(part.row_type)
                rows = row_actions(part, schema, graph, labels, space, part_mask, self._first)
                self._row_actions[part.path] = rows
                self._warn_of_strays(part, rows.stray)
                self._mark_legal(graph, part, rows.legal)
                if part.optional:
                    masks[part.path] = np.array([bool(rows.passing)])
            elif part.kind != "categorical":
                require_all_allowed(part_mask, f"the {type(part.spec).__name__} {part.label!r}")
            elif part_mask is not None:
                masks[part.path] = mask_table(self._mask_spaces[part.path], part_mask)
        extras = {**observed.texts, **self._logged.values()}
        return Observation(nest(graph), action_mask=nest(masks), extras=extras)

    def _mark_legal(
        self, graph: dict[Key, np.ndarray], part: SelectionPart, legal: np.ndarray
    ) -> None:
        """Write ``legal`` into the selection's field. If the user's graph has it, both count."""
        field = part.mask_field
        if field is not None and sum(p.mask_field is field for p in self._selections) == 1:
            graph[field.key] = graph.get(field.key, True) & legal.reshape(-1, *field.shape)
        elif not legal.all() and not self._terminated:
            advice = "Leave out legal=." if field is None else "It shares one with another part."
            raise ValueError(
                f"The env's mask or action_space rules out some {part.noun}s, so {part.label!r} "
                f"needs a boolean field of its own. {advice}"
            )

    def _warn_of_strays(self, part: SelectionPart, stray: Sequence[int]) -> None:
        if stray and not (self._has_warned_of_strays or self._terminated):
            self._has_warned_of_strays = True
            warnings.warn(
                f"The actions {stray[:20]} of the env's {self._space} select no {part.noun} of its "
                "graph, so they are never taken. If they are padding, mask them. If one means "
                "'stop' or 'pass', give the selection optional=True. If NetworkX labels the nodes "
                "with ints, the action for a node is its label.",
                stacklevel=2,
            )


def _nested_like(action: Any, values: Mapping[Key, object], path: Key = ()) -> object:
    """The values of the parts, in the dicts, lists and tuples of the declared ``action``."""
    if path in values:
        return values[path]
    if isinstance(action, list | tuple):
        items = [_nested_like(part, values, (*path, str(n))) for n, part in enumerate(action)]
        return items if isinstance(action, list) else tuple(items)
    return {name: _nested_like(action[name], values, (*path, str(name))) for name in action.keys()}


def _with_legal_fields(
    spec: BaseGraphSpec, parts: Mapping[Key, TensorSpec], legal: bool | Collection[str]
) -> tuple[BaseGraphSpec, dict[Key, TensorSpec]]:
    """Give the selections a field each, which is how the env's mask reaches the policy."""
    paths = {
        ".".join(path) or "action": path
        for path, part in parts.items()
        if isinstance(without_after(part), Selection) and without_after(part).mask_field is None
    }
    if isinstance(legal, bool):
        legal = list(paths) if legal else []
    if isinstance(legal, str) or not set(legal) <= paths.keys():
        raise ValueError(f"legal must be True, False or a list from {list(paths)}; got {legal!r}.")
    parts = dict(parts)
    for path in (path for name, path in paths.items() if name in legal):
        part, schema = parts[path], schema_of(spec)
        selection = without_after(part).clone()
        selection.mask_field = "_".join(("legal", *path))
        spec = _with_flag(schema, selection.row_type_in(schema, "The action"), selection.mask_field)
        if isinstance(part, After):
            selection = After(part.earlier, selection, among=part.among, edge_type=part.edge_type)
        parts[path] = selection
    return spec, parts


def _with_flag(schema: GraphSchema, row_type: RowType, name: str) -> BaseGraphSpec:
    """The spec of ``schema``, with one more boolean field on a node or edge type."""

    def specs(fields: list[Field]) -> dict[str, TensorSpec]:
        return {field.key[-1]: field.row for field in fields}

    nodes = {node_type: specs(fields) for node_type, fields in schema.nodes.items()}
    edges = {edge_type: specs(fields) for edge_type, fields in schema.edges.items()}
    of_type = nodes[row_type] if isinstance(row_type, str) else edges[row_type]
    if name in of_type:
        raise ValueError(
            f"The graph has a field {name!r} already. If it marks the legal rows, pass "
            f"mask={name!r} to the selection. If not, rename it, or pass legal=False."
        )
    of_type[name] = Binary(1, dtype=torch.bool)
    if schema.heterogeneous:
        return HeteroGraphSpec(nodes, edges, specs(schema.context))
    return GraphSpec(nodes[NODE], edges[EDGE], specs(schema.context))
