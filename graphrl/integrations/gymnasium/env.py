"""A Gymnasium env as a graph env."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import networkx as nx
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from torch_geometric.data import Data, HeteroData

from graphrl.agents.selection import SelectionPart
from graphrl.envs.adapter import BareStep
from graphrl.envs.declaration import as_dicts
from graphrl.envs.graph_env import GraphEnv
from graphrl.envs.protocol import Observation, Outcome
from graphrl.integrations.gymnasium import actions
from graphrl.integrations.masks import (
    MASK_NAMES,
    find_mask,
    mask_method,
    mask_table,
    require_all_allowed,
)
from graphrl.integrations.spaces import (
    MASK,
    OLD_GYM,
    ArraySpace,
    GraphSpace,
    Space,
    field_names,
    filler,
    from_env,
    leaf_spaces,
    pick,
    refuse_old_gym,
    to_space,
    to_spec,
)
from graphrl.integrations.wrapper import Info, MissingInfo, Wrapper
from graphrl.settings import require_function
from graphrl.specs.actions import PerRow, Selection
from graphrl.specs.convert import Labels, flatten_graph, read_networkx, to_arrays
from graphrl.specs.fields import Key, RowType, leaves, nest
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, schema_of

_GRAPHS = Data | HeteroData | nx.Graph
_WITH_STANDARD_MASK = ArraySpace | spaces.Dict | spaces.Tuple
_PASS_SPEC = (
    "For an env that returns PyG or NetworkX graphs, or a dict with an 'edge_index', pass "
    "spec=GraphSpec(...). To build the graph from the observation, also pass graph=."
)


def from_gymnasium(
    env: gymnasium.Env[Any, Any],
    *,
    spec: BaseGraphSpec | None = None,
    action: object = None,
    extras: Sequence[str] = (),
    costs: Sequence[str] = (),
    edges: object = None,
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
            episode counts. An episode without any has NaN.
        costs: keys of ``info`` that hold a step's cost, as in :class:`Outcome`.
        edges: for an env with a tuple of agents, such as lbforaging and rware: ``"all"``, or the
            edges between their numbers as :func:`from_pettingzoo` takes them. ``mask`` is then as
            there too.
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
        A :class:`GraphEnv` that steps ``env``. It has a single agent, or with ``edges`` groups.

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
    refuse_old_gym(env.action_space)
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise TypeError("Expected one env, got a vector env. gr.train and gr.vectorize batch it.")
    _refuse_running_statistics(env)
    if edges is not None:
        if any(given is not None for given in (spec, action, graph, env_action)):
            raise ValueError(
                "edges= makes each agent a node, so leave spec, action, graph and env_action out."
            )
        from graphrl.integrations.pettingzoo.tuples import from_tuples  # PettingZoo is optional

        return from_tuples(env, edges, extras, costs, mask)
    require_function("graph", graph, "observation")
    require_function("mask", mask, "observation", "info")
    require_function("env_action", env_action, "action", "observation")
    if graph is not None and spec is None:
        raise ValueError("graph= is a function of the observation, and needs spec= beside it.")
    if env_action is not None and action is None:
        raise ValueError("env_action= translates the action that action= declares. Pass both.")
    reader = SpaceReader(env.observation_space) if spec is None else SpecReader(spec, graph)
    if action is None:
        action = to_spec(env.action_space, action=True)
    return GymnasiumAdapter(env, reader, action, extras, costs, mask, env_action, legal)


def _refuse_running_statistics(env: gymnasium.Env[Any, Any]) -> None:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, NormalizeObservation | NormalizeReward) and env.update_running_mean:
            raise ValueError(
                f"Each copy of the env would have its own statistics in {type(env).__name__}, and "
                "a run stores none of them. Leave the wrapper out, as gr.train scales the "
                "features, or give it fixed statistics and set update_running_mean = False."
            )
        env = env.env


class ObservedGraph(NamedTuple):
    """The fields of one observation's graph by key, and what came with them."""

    fields: dict[Key, Any]
    mask: object  # as the env gave it
    texts: Mapping[str, object]
    labels: Mapping[RowType, Labels]  # how the env knows the rows of a NetworkX graph


class SpaceReader:
    """Follows ``observation_space``. Without a ``Graph`` in it, one node holds all the numbers.

    Attributes:
        graph: the path and the reader of the ``Graph`` space, if there is one.
        texts: the names of the ``Text`` entries.
    """

    def __init__(self, space: Space) -> None:
        found = {path: leaf for path, leaf in leaf_spaces(space) if path[:1] != (MASK,)}
        graphs = [(path, GraphSpace(s)) for path, s in found.items() if isinstance(s, spaces.Graph)]
        if len(graphs) > 1:
            raise ValueError(f"observation_space may hold one spaces.Graph, and has {len(graphs)}.")
        self.graph = graphs[0] if graphs else None
        if self.graph is not None:
            del found[self.graph[0]]
        elif any(path[-1:] == ("edge_index",) for path in found):
            raise ValueError(f"observation_space has an 'edge_index'. {_PASS_SPEC}")
        self._entries = field_names(found.items(), "x" if self.graph is None else "context")
        by_name = {name: leaf for name, (_, leaf) in self._entries.items()}
        self.texts = [name for name, leaf in by_name.items() if isinstance(leaf, spaces.Text)]
        try:
            fields = {name: to_spec(s) for name, s in by_name.items() if name not in self.texts}
        except ValueError as error:
            raise ValueError(f"In observation_space: {error} {_PASS_SPEC}") from None
        self.spec = GraphSpec(fields) if self.graph is None else self.graph[1].spec(fields)

    def __call__(self, observation: object, hidden: Collection[str]) -> ObservedGraph:
        if isinstance(observation, _GRAPHS):
            raise ValueError(f"The observation is a {type(observation).__name__}. {_PASS_SPEC}")
        values = {
            name: from_env(space, pick(observation, path))
            for name, (path, space) in self._entries.items()
            if name not in hidden
        }
        texts = {name: values.pop(name) for name in self.texts}
        if self.graph is None:
            values = {name: np.asarray(value)[None] for name, value in values.items()}
            values["edge_index"] = np.zeros((2, 0), np.int64)
        else:
            path, space = self.graph
            values = space.read(pick(observation, path), hidden) | values
        fields: dict[Key, object] = {(name,): value for name, value in values.items()}
        return ObservedGraph(fields, find_mask(observation), texts, {})


class SpecReader:
    """Reads a dict of arrays, a PyG graph or a NetworkX graph by the user's spec."""

    def __init__(self, spec: BaseGraphSpec, to_graph: Callable[[Any], object] | None) -> None:
        self.spec, self._schema, self._to_graph = spec, schema_of(spec), to_graph
        self.texts: list[str] = []
        self._declared = {key[0] for key in self._schema.keys}

    def __call__(self, observation: object, hidden: Collection[str]) -> ObservedGraph:
        built = observation if self._to_graph is None else self._to_graph(observation)
        if built is None:
            raise TypeError("The function in graph= returned None.")
        graph, beside = self._unpack(built)
        if isinstance(graph, nx.Graph):
            fields, labels = read_networkx(graph, self._schema.without(hidden), beside)
            attributes = graph.graph
        else:
            fields, labels = flatten_graph(graph), {}
            attributes = graph
            if not isinstance(graph, Mapping):
                attributes = {name: getattr(graph, name, None) for name in MASK_NAMES}
        fields = {
            key: value
            for key, value in (flatten_graph(beside) | fields).items()
            if key[0] in self._declared or key[0] not in MASK_NAMES
        }
        return ObservedGraph(fields, find_mask(built, attributes, observation), {}, labels)

    def _unpack(self, built: object) -> tuple[Any, dict[str, object]]:
        """The graph and what is beside it, as in ``{"graph": ..., "action_mask": ...}``."""
        if isinstance(built, Mapping):
            for name, value in built.items():
                if isinstance(name, str) and name not in (*self._declared, *MASK_NAMES):
                    if isinstance(value, _GRAPHS | Mapping):
                        return value, {key: entry for key, entry in built.items() if key != name}
        return built, {}


class GymnasiumAdapter(Wrapper):
    """Keeps the env's latest observation, and what its actions mean on that."""

    _advice_on_old_api = OLD_GYM

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        reader: SpaceReader | SpecReader,
        action: object,
        extras: Sequence[str],
        costs: Sequence[str],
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
        spec, parts = actions.with_legal_fields(reader.spec, parts, legal)
        super().__init__(env, spec, extras, costs, texts=reader.texts, action=nest(parts))
        self._reader, self._observed_schema = reader, schema_of(reader.spec)
        self._users_action, self._users_mask, self._env_action = action, mask, env_action
        (group,) = self.env_schema.groups
        self._parts = nest({part.path: part for part in group.parts})
        self._selections = [part for part in group.parts if isinstance(part, SelectionPart)]
        self._mask_spaces = {
            p.path: to_space(p.spec) for p in group.parts if p.kind == "categorical"
        }
        self._latest = BareStep(None, {}, False, False, first=True)
        self._row_actions: dict[Key, actions.RowActions] = {}
        self._space: Space | None = None

    def new_episode(self) -> None:
        self._latest = BareStep(*self._first_observation(), False, False, first=True)
        self._note_extras(self._latest.info)

    def observe(self) -> Observation:
        if self._latest.seen is None and self._latest.terminated:
            texts = dict.fromkeys(self._reader.texts, "")
            return Observation(None, extras=texts | self._latest_extras())
        return self._observation(hidden=())

    def act(self, action: object) -> Outcome:
        seen, reward, terminated, truncated, info = self._step_inner(self.bare_action(action))
        if isinstance(reward, list | tuple) and len(reward) > 1:
            raise ValueError(
                f"The env gave {len(reward)} rewards, so it has several agents. Pass edges='all' "
                "to from_gymnasium, or the edges between their numbers."
            )
        self._latest = BareStep(seen, info, terminated, truncated, first=False)
        self._note_extras(info)
        costs = self._costs_in(info)
        if terminated or truncated:
            self._warn_of_missing_extras()
        return Outcome(reward, bool(terminated), bool(truncated), costs=costs)

    def read_bare(self, step: BareStep, hidden: Collection[str]) -> Observation:
        self._latest = step._replace(terminated=False, truncated=False)
        return self._observation(hidden)

    def bare_action(self, action: object) -> object:
        values: dict[Key, object] = {}
        for part, space, _ in actions.split_by_part(self._parts, self._space, None):
            value, rows = pick(action, part.path), self._row_actions.get(part.path)
            if value is None:  # a pass, or a part that an earlier pass skips
                values[part.path] = rows.passing[0] if rows and rows.passing else filler(space)
            elif rows is not None:
                values[part.path] = rows.actions[value]
            else:
                values[part.path] = actions.to_member(space, part, value)
        if self._env_action is not None:
            declared = actions.nested_like(self._users_action, values)
            return self._env_action(declared, self._latest.seen)
        return actions.assemble(self._space, nest(values))

    def _observation(self, hidden: Collection[str]) -> Observation:
        seen, _, terminated, _, first = self._latest
        if seen is None:
            raise ValueError(
                "The observation is None, which only a terminated step may give. A truncated step "
                "needs a real one, because its value stands for the rest of the episode."
            )
        # Read each time, as the env may give each graph a space of its own size.
        self._space = self.env.action_space if self._env_action is None else None
        graph, mask, texts, labels = self._reader(seen, hidden)
        # Nobody acts after a termination, and many envs have no proper mask for that state.
        mask = None if terminated else self._read_mask(mask)
        schema = self._observed_schema.without(hidden)
        if self._selections:
            graph = to_arrays(schema, nest(graph))
        tables = {}
        for part, space, part_mask in actions.split_by_part(self._parts, self._space, mask):
            if isinstance(part, SelectionPart):
                of_rows = labels.get(part.row_type)
                rows = actions.row_actions(part, schema, graph, of_rows, space, part_mask, first)
                self._row_actions[part.path] = rows
                self._mark_legal(graph, part, rows)
                if part.optional:
                    tables[part.path] = np.array([bool(rows.passing)])
            elif part.kind != "categorical":
                require_all_allowed(part_mask, f"the {type(part.spec).__name__} {part.label!r}")
            elif part_mask is not None:
                tables[part.path] = mask_table(self._mask_spaces[part.path], part_mask)
        extras = {**texts, **self._latest_extras()}
        return Observation(nest(graph), action_mask=nest(tables), extras=extras)

    def _read_mask(self, in_observation: object) -> object:
        info = self._latest.info
        if self._users_mask is not None:
            return self._users_mask(self._latest.seen, MissingInfo() if info is None else info)
        mask = find_mask(info) if in_observation is None else in_observation
        if mask is None:
            method = mask_method(self.env)
            mask = method() if callable(method) else method
        if mask is None and info is None and (self._selections or self._mask_spaces):
            MissingInfo.refuse()
        if mask is not None and not isinstance(self._space, _WITH_STANDARD_MASK):
            why = f"The action_space {self._space} has no standard mask"
            if self._env_action is not None:
                why = "With env_action=, a mask must be about action= and not about action_space"
            raise ValueError(
                f"The env gives an action mask. {why}. Pass mask=, a function of the observation "
                "and info. For a selection it returns a flag for each node or edge, in order."
            )
        return mask

    def _mark_legal(
        self, graph: dict[Key, np.ndarray], part: SelectionPart, rows: actions.RowActions
    ) -> None:
        """Write the legal rows to the selection's field. If the user's graph has it, both count."""
        field = part.mask_field
        if rows.stray and not (self._latest.terminated or self._latest.truncated):
            raise ValueError(
                f"The actions {rows.stray[:20]} of the env's {self._space} select no {part.noun} "
                "of its graph, so they could never be taken. If one means 'stop' or 'pass', give "
                "the selection optional=True. If they are padding, rule them out, as with "
                "mask=lambda observation, info: np.arange(actions) < rows. If NetworkX labels the "
                "nodes with ints, the action for a node is its label."
            )
        if field is not None and sum(p.mask_field is field for p in self._selections) == 1:
            graph[field.key] = graph.get(field.key, True) & rows.legal.reshape(-1, *field.shape)
        elif not rows.legal.all() and not self._latest.terminated:
            advice = "Leave out legal=." if field is None else "It shares one with another part."
            raise ValueError(
                f"The env's mask or action_space rules out some {part.noun}s, so {part.label!r} "
                f"needs a boolean field of its own. {advice}"
            )
