"""A Gymnasium env as a graph env."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Binary

from graphrl.agents.part import ActionPart
from graphrl.agents.schema import EnvSchema, make_group
from graphrl.agents.selection import SelectionPart
from graphrl.envs.protocol import Observation, Outcome
from graphrl.envs.python.adapter import BareStep
from graphrl.envs.python.env import GraphEnv
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.envs.sequences import as_dicts
from graphrl.integrations import spaces as bridge
from graphrl.integrations.gymnasium.actions import assemble, space_and_mask, to_member
from graphrl.integrations.gymnasium.choices import Choice, make_choice
from graphrl.integrations.gymnasium.graphs import Reading, SpaceReader, SpecReader
from graphrl.integrations.infos import InfoExtras
from graphrl.integrations.masks import find_mask, mask_method, require_all_allowed, to_mask
from graphrl.integrations.wrapper import Wrapper
from graphrl.specs.actions import PerRow, Selection
from graphrl.specs.convert import to_arrays
from graphrl.specs.fields import EDGE, NODE, EdgeType, Field, GraphSchema, Key
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, HeteroGraphSpec, schema_of
from graphrl.specs.trees import leaves, nest


def from_gymnasium(
    env: Any,
    *,
    spec: BaseGraphSpec | None = None,
    action: Any = None,
    extras: Sequence[str] = (),
    graph: Callable[[Any], Any] | None = None,
) -> GraphEnv:
    """Wrap a Gymnasium env.

    A ``spaces.Graph`` gives the fields ``x`` and ``edge_attr``. Other entries of a ``Dict`` or
    ``Tuple`` around it become context, and text becomes extras. If there is no graph, one node
    holds the observation. An ``"action_mask"`` in the observation or in ``info`` is obeyed, and so
    is a method ``action_masks()``.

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
    bridge.require_gymnasium(env.action_space)
    if isinstance(env, bridge.gymnasium.vector.VectorEnv):
        raise TypeError("Expected one env, got a vector env. gr.train and gr.vectorize batch it.")
    if graph is not None and (spec is None or not callable(graph)):
        raise ValueError("graph= is a function of the observation, and needs spec= beside it.")
    reader = SpaceReader(env.observation_space) if spec is None else SpecReader(spec, graph)
    if action is None:
        action = bridge.to_spec(env.action_space, action=True)
    action, _ = as_dicts(action)  # action_space says where the env wants tuples
    action = nest({tuple(map(str, path)): part for path, part in leaves(action)})
    if isinstance(reader, SpaceReader) and reader.graph is None:
        if any(isinstance(part, Selection | PerRow) for _, part in leaves(action)):
            raise ValueError(
                "action= is about nodes or edges, and observation_space has no spaces.Graph. For "
                "an env that returns PyG or NetworkX graphs, pass spec=GraphSpec(...)."
            )
    return _Gymnasium(env, reader, action, InfoExtras(extras))


class _Translator:
    """Turns the env's observations into ours, and our actions on them into the env's.

    Attributes:
        graph: the fields of the latest observation.
        has_mask: whether it came with a mask.
        masks: its masks of the categorical parts, and of passing.
        choices: its options of the selections.
    """

    def __init__(self, env: Any, reader: SpaceReader | SpecReader, action: Any) -> None:
        self.env, self.reader, self.schema = env, reader, schema_of(reader.spec)
        self.parts = make_group(self.schema, None, action, []).parts
        self.selects = any(part.kind == "selection" for part in self.parts)
        self._mask_spaces = {
            p.path: bridge.to_space(p.spec) for p in self.parts if p.kind == "categorical"
        }

    def read(
        self, seen: Any, info: Any, *, first: bool, terminated: bool, hidden: Collection[str] = ()
    ) -> None:
        if seen is None:
            raise ValueError(
                "The observation is None, which only a terminated step may give. A truncated step "
                "needs a real one, because its value stands for the rest of the episode."
            )
        reading, schema = self.reader(seen, hidden), self.schema.without(hidden)
        self.graph, self.texts = reading.fields, reading.texts
        if self.selects:
            self.graph = to_arrays(schema, nest(self.graph))
        self.masks: dict[Key, np.ndarray] = {}
        self.choices: dict[Key, Choice] = {}
        # The env may give each graph a space of its own size.
        self.space, mask = self.env.action_space, self._mask(reading, info, terminated)
        self.has_mask = mask is not None
        for part in self.parts:
            space, own = space_and_mask(self.space, mask, part.path)
            if isinstance(part, SelectionPart):
                labels = reading.labels.get(part.row_type)
                choice = make_choice(schema, part, self.graph, labels, space, own, first=first)
                self.choices[part.path] = choice
                if part.optional:
                    self.masks[part.path] = np.array([bool(choice.passing)])
            elif part.kind != "categorical":
                require_all_allowed(own, f"the {type(part.spec).__name__} {part.label!r}")
            elif own is not None:
                self.masks[part.path] = to_mask(self._mask_spaces[part.path], own)

    def _mask(self, reading: Reading, info: Any, terminated: bool) -> Any:
        if terminated:  # nobody acts, and many envs have no proper mask for that state
            return None
        mask = find_mask(info) if reading.mask is None else reading.mask
        if mask is not None:
            return mask
        method = mask_method(self.env)
        return method() if callable(method) else method

    def action(self, action: Any) -> Any:
        values = {}
        for part in self.parts:
            value = bridge.pick(action, part.path)
            space, _ = space_and_mask(self.space, None, part.path)
            if value is None and part.optional and self.choices[part.path].passing:
                (values[part.path],) = self.choices[part.path].passing
            elif value is None:
                values[part.path] = bridge.filler(space)
            elif part.kind == "selection":
                values[part.path] = self.choices[part.path].actions[value]
            else:
                values[part.path] = to_member(space, part, value)
        return assemble(self.space, nest(values))


class _Gymnasium(Wrapper):
    _advice_on_old_api = bridge.OLD_GYM

    def __init__(
        self, env: Any, reader: SpaceReader | SpecReader, action: Any, logged: InfoExtras
    ) -> None:
        translator = _Translator(env, reader, action)
        spec, specs = reader.spec, dict(leaves(action))
        # The env's mask reaches a selection as a field of the graph.
        for part in self._parts_to_flag(translator):
            name = "_".join(("legal", *part.path))
            assert part.row_type is not None
            spec = _with_flag(schema_of(spec), part.row_type, name)
            specs[part.path] = flagged = part.spec.clone()
            flagged.mask_field = name
            if part.dependence is not None:
                specs[part.path] = part.dependence.spec._with_spec(flagged)
        if shared := logged.widths.keys() & reader.texts:
            raise ValueError(f"{min(shared)!r} is in extras, and also a text of the observation.")
        extras = {**dict.fromkeys(reader.texts, str), **logged.widths}
        super().__init__(spec, action=nest(specs), extras=extras)
        self.env, self._translator, self._logged = env, translator, logged
        self._action_parts = EnvSchema.of(self).group(None).parts
        self._warned = False

    def _parts_to_flag(self, translator: _Translator) -> list[ActionPart]:
        """The selections that get a field of flags.

        A field is an input of the networks. Stored runs have one for a lone selection on a
        homogeneous graph, so others get one only if a trial reset shows that they need it.
        """
        parts = [
            part
            for part in translator.parts
            if part.kind == "selection" and part.mask_field is None
        ]
        if not parts or not (translator.schema.heterogeneous or parts[0].path):
            return parts
        seen, info = self._reset_env(translator.env, seed=0)
        translator.read(seen, info, first=True, terminated=False)
        # Or else all unseeded envs would go on from the trial's seed.
        self._next_seed = int(np.random.default_rng().integers(SEED_LIMIT))
        choices = translator.choices
        return [p for p in parts if choices[p.path].masked or not choices[p.path].legal.all()]

    def new_episode(self) -> None:
        self._seen, self._info = self._reset_inner()
        self._first, self._terminated = True, False
        self._logged.clear()
        self._logged.read(self._info)

    def read_bare(self, given: BareStep, hidden: Collection[str]) -> Observation:
        self._seen, self._info = given.seen, given.info
        self._first, self._terminated = given.first, False
        observation = self._observation(hidden)
        if given.info is None and not self._translator.has_mask:
            self._ask_for_info()
        return observation

    def bare_action(self, action: Any) -> Any:
        return self._translator.action(action)

    def observe(self) -> Observation:
        return self._observation(hidden=())

    def _observation(self, hidden: Collection[str]) -> Observation:
        translator = self._translator
        if self._seen is None and self._terminated:
            texts = dict.fromkeys(translator.reader.texts, "")
            return Observation(None, extras=texts | self._logged.values())
        translator.read(
            self._seen, self._info, first=self._first, terminated=self._terminated, hidden=hidden
        )
        graph = dict(translator.graph)
        selections = [part for part in self._action_parts if isinstance(part, SelectionPart)]
        for part in selections:
            choice, flags = translator.choices[part.path], part.mask_field
            if len(choice.stray) and not (self._warned or self._terminated):
                self._warn_of(choice.stray, part.noun)
            shared = sum(other.mask_field is flags for other in selections) > 1
            if flags is not None and not shared:
                own = graph.get(flags.key, True)
                graph[flags.key] = own & choice.legal.reshape(-1, *flags.shape)
            elif not choice.legal.all() and not self._terminated:
                raise ValueError(
                    f"The env's mask or action_space rules out some {part.noun}s, so "
                    f"{part.label!r} needs a boolean field of its own. Add one to the graph, which "
                    f"may be all true, and name it: {type(part.spec).__name__}(mask=...)."
                )
        extras = {**translator.texts, **self._logged.values()}
        return Observation(nest(graph), action_mask=nest(translator.masks), extras=extras)

    def _warn_of(self, stray: np.ndarray, kind: str) -> None:
        self._warned = True
        warnings.warn(
            f"The actions {stray[:20].tolist()} of the env's {self.env.action_space} select no "
            f"{kind} of its graph, so they are never taken. If they are padding, mask them. If one "
            "means 'stop' or 'pass', give the selection optional=True. If NetworkX labels the "
            "nodes with ints, the action for a node is its label.",
            stacklevel=2,
        )

    def act(self, action: Any) -> Outcome:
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


def _with_flag(schema: GraphSchema, row_type: str | EdgeType, name: str) -> BaseGraphSpec:
    """The spec of ``schema``, with one more boolean field on a node or edge type."""

    def rows(fields: list[Field]) -> dict[str, Any]:
        return {field.key[-1]: field.row for field in fields}

    nodes = {node_type: rows(fields) for node_type, fields in schema.nodes.items()}
    edges = {edge_type: rows(fields) for edge_type, fields in schema.edges.items()}
    own = nodes[row_type] if isinstance(row_type, str) else edges[row_type]
    if name in own:
        raise ValueError(
            f"The graph has a field {name!r} already. If it marks the legal rows, pass "
            f"mask={name!r} to the selection. If not, rename it."
        )
    own[name] = Binary(1, dtype=torch.bool)
    if schema.heterogeneous:
        return HeteroGraphSpec(nodes, edges, rows(schema.context))
    return GraphSpec(nodes[NODE], edges[EDGE], rows(schema.context))
