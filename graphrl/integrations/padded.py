"""A graph env as other frameworks take it: action spaces, padded observations and their GNN."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from graphrl.agents.core import ActionPart, AgentGroup, AgentRows, DiscretePart
from graphrl.agents.kinds import CategoricalPart, PerRowPart
from graphrl.agents.legal import PASS
from graphrl.agents.schema import EnvSchema, SlotGroup
from graphrl.batching.graphs import Graphs
from graphrl.batching.padding import MASKS, Limits, mask_name, pad_graphs, unpad_graphs
from graphrl.envs.base import RandomPolicy, close
from graphrl.envs.seeding import seeded
from graphrl.integrations.spaces import (
    MASK,
    Path,
    Space,
    categories,
    dict_space,
    leaf_spaces,
    pick,
    to_box,
    to_space,
)
from graphrl.policy.networks import EncoderChoice, NetworkOptions, Networks
from graphrl.policy.steps import FlatSteps
from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import Field, Key, Owner, RowFormat, as_array, nest, reshaped
from graphrl.specs.leaves import EMPTY
from graphrl.training.normalizer import Normalizer

Arrays = dict[str, np.ndarray]
Masks = dict[ActionPart, np.ndarray]
"""For each discrete part of an agent, a row of flags for each component, all of one length."""
EnvSource: TypeAlias = EnvBase | Callable[[], EnvBase]

# Entries are not named with dots, as frameworks name their modules after them.
_NODE_OF_AGENT = "agent/node"
_MEASURED_STEPS = 256


class ActionSpaces:
    """``limits`` has the most rows of each type that an action is about.

    Attributes:
        space: that of the whole action.
        by_part: that of each part.
        discrete: the values of each discrete part, in the order of ``space``.
    """

    def __init__(self, group: AgentGroup, limits: Mapping[Owner, int], padded: bool) -> None:
        if any(part.dependence is not None for part in group.parts):
            raise ValueError(
                "A Gymnasium space takes no After, as a mask cannot depend on another part."
            )
        self.by_part = {part: _space_of(part, limits, padded) for part in group.parts}
        self.space = dict_space(nest({part.path: self.by_part[part] for part in group.parts}))
        part_at: dict[Path, ActionPart] = {part.path: part for part in group.parts}
        self.discrete = {
            part_at[path]: found
            for path, space in leaf_spaces(self.space)
            if (found := categories(space)) is not None
        }

    def masks(self, agents: AgentRows) -> list[Masks]:
        tables = {}
        for part, found in self.discrete.items():
            table = tables[part] = np.zeros((len(agents), *found.exists.shape), bool)
            if not isinstance(part, DiscretePart):  # a value for each row, which has no mask
                table[:] = found.exists
                continue
            options = part.options(agents)
            if part.kind != "selection":
                table.flat[options.source.cpu().numpy()] = True
                continue
            rows = options.action.cpu().numpy()
            if (rows >= (most := found.counts - part.optional)).any():
                raise ValueError(f"Row {rows.max()} can be chosen, but max_options is {most}.")
            table[options.choices.segment_ids.cpu().numpy(), rows] = True
        return [{part: tables[part][agent] for part in tables} for agent in range(len(agents))]

    def flags(self, masks: Masks | None) -> np.ndarray:
        """A flag for each value of each discrete component. Without ``masks``, none is set."""
        if not masks:
            return np.zeros(sum(found.counts.sum() for found in self.discrete.values()), bool)
        return np.concatenate([masks[part][found.exists] for part, found in self.discrete.items()])

    def read(
        self, action: object, masks: Masks, graph: Graphs, rng: np.random.Generator | None
    ) -> tuple[dict[Key, Tensor], bool]:
        """One agent's action as a step holds it, and whether it was legal.

        ``rng`` draws a legal value for each illegal component. Without it, such a one is refused.
        """
        tensors: dict[Key, Tensor] = {}
        is_legal = True
        for part, space in self.by_part.items():
            value = np.asarray(pick(action, part.path))
            value = reshaped(value, space.shape or (), repr(part.label))
            if part in self.discrete:
                found, mask = self.discrete[part], masks[part]
                chosen = np.arange(mask.shape[-1]) == np.expand_dims(value - found.lowest, -1)
                if not (chosen & found.exists).any(-1).all():
                    raise ValueError(f"{part.label!r} is {value.tolist()!r:.80}, not in {space}.")
                if not (allowed := (chosen & mask).any(-1)).all():
                    if rng is None:
                        raise ValueError(
                            f"{part.label!r} is {value.tolist()!r:.80}, which is illegal. Obey the "
                            "action mask, or pass replace_illegal=True."
                        )
                    drawn = np.where(mask, rng.random(mask.shape), -1).argmax(-1)
                    value, is_legal = np.where(allowed, value, drawn + found.lowest), False
                value = value - found.lowest
                if part.optional and value == found.counts - 1:
                    value = np.array(PASS)
            tensors["action", *part.path] = _as_tensor(part, value, graph)
        return tensors, is_legal


def _as_tensor(part: ActionPart, value: np.ndarray, graph: Graphs) -> Tensor:
    """``value`` has categories that count from 0, and may be flat or padded."""
    each = part.each if isinstance(part, PerRowPart) else part
    if isinstance(each, CategoricalPart):
        value = value.reshape(-1, *each.lowest.shape) + each.lowest
        value = value if isinstance(part, PerRowPart) else value[0]
    tensor = torch.tensor(value).to(graph.device, part.spec.dtype)
    if isinstance(part, PerRowPart):
        return Ragged.from_list([tensor[: graph.segments[part.row_type].total]])[0]
    return tensor


def _space_of(part: ActionPart, limits: Mapping[Owner, int], padded: bool) -> Space:
    """Frameworks take each ``Box`` for continuous, and categories only in one row and from 0."""
    if part.kind == "selection":
        return spaces.Discrete(limits[part.row_type] + part.optional)
    if isinstance(part, PerRowPart):
        rows = limits[part.row_type]
        if isinstance(part.each, CategoricalPart):
            return spaces.MultiDiscrete(np.tile(part.each.offered.sum(-1).ravel(), rows))
        return to_box(part.each.spec, rows)
    if not isinstance(part, CategoricalPart):
        return to_box(part.spec) if padded else to_space(part.spec)
    counts = part.offered.sum(-1)
    if padded and counts.ndim > 1:
        return spaces.MultiDiscrete(counts.ravel())
    if not isinstance(space := to_space(part.spec), spaces.Box):
        return space
    start = np.zeros_like(part.lowest) if padded else part.lowest
    if counts.shape:
        return spaces.MultiDiscrete(counts, start=start)
    return spaces.Discrete(int(counts), start=int(start))


class PaddedFormat:
    """Writes the observations of one group, and reads batches of them back.

    Attributes:
        space: the observation space.
        mask_key: the entry with the legal actions, if any are discrete. Libraries pass an
            ``"action_mask"`` to ``sample``, and only ``Discrete`` takes one row of flags there.
    """

    def __init__(self, env_schema: EnvSchema, group: AgentGroup, limits: Limits) -> None:
        self._env_schema, self._group, self._limits = env_schema, group, limits
        self.actions = ActionSpaces(group, limits, padded=True)
        self._fields = {"/".join(field.key): field for field in env_schema.graph.fields}
        self._row_masks = {_row_mask_key(env_schema, row_type): row_type for row_type in limits}
        self._features = {"/".join(("agent/observation", *key)): key for key in group.observation}
        boxes = [(name, self._box(field)) for name, field in self._fields.items()]
        boxes += [(name, _flags(limits[row_type])) for name, row_type in self._row_masks.items()]
        boxes += [(name, _lone(group.observation[path])) for name, path in self._features.items()]
        if isinstance(group, SlotGroup):
            boxes.append((_NODE_OF_AGENT, spaces.Box(-1, limits[group.node_type], (1,), np.int64)))
        self.mask_key = None
        if count := len(self.actions.flags(None)):
            is_one = isinstance(self.actions.space, spaces.Discrete)
            self.mask_key = MASK if is_one else f"{MASK}s"
            boxes.append((self.mask_key, _flags(count)))
        name, uses = Counter(name for name, _ in boxes).most_common(1)[0]
        if uses > 1:
            raise ValueError(f"A padded observation has its own entry {name!r}. Rename the field.")
        self._boxes = dict(boxes)
        self.space = spaces.Dict(dict(boxes))

    def _box(self, field: Field) -> spaces.Box:
        if field.role == "context":
            return _lone(field.row)
        if field.role == "edge_index":
            nodes = max(self._limits[end] for end in field.ends)
            return spaces.Box(0, nodes, (2, self._limits[field.owner]), np.int64)
        return to_box(field.row, self._limits[field.owner])

    def graph(self, graph: Graphs) -> Arrays:
        """The entries that all agents share, from a batch of one graph."""
        schema = graph.schema
        fields, masks = pad_graphs(schema, graph.to_ragged(), self._limits)
        tensors = {name: fields[field.key] for name, field in self._fields.items()}
        tensors |= {name: masks[mask_name(schema, rows)] for name, rows in self._row_masks.items()}
        return self._as_members({name: as_array(value) for name, value in tensors.items()})

    def agent(self, masks: Masks | None, slot: TensorDictBase | None = None) -> Arrays:
        """The entries of one agent. One that is gone has no ``masks``, and a single no ``slot``."""
        entries = {} if self.mask_key is None else {self.mask_key: self.actions.flags(masks)}
        if isinstance(self._group, SlotGroup):
            entries[_NODE_OF_AGENT] = np.array([-1 if slot is None else int(slot["node"])])
        for name, path in self._features.items():
            blank = RowFormat(self._group.observation[path]).blank()
            entries[name] = blank if slot is None else as_array(slot["observation", *path])
        return self._as_members(entries)

    def _as_members(self, arrays: Arrays) -> Arrays:
        return {
            name: value.astype(self._boxes[name].dtype).reshape(self._boxes[name].shape)
            for name, value in arrays.items()
        }

    def steps(self, observations: Mapping[str, Tensor]) -> TensorDict:
        """A step for each observation, with its agent alone in a group and every action allowed."""
        schema, group = self._env_schema.graph, self._group
        self._require_whole_numbers(observations)
        fields = {f.key: observations[name].to(f.row.dtype) for name, f in self._fields.items()}
        fields |= {f.key: fields[f.key].reshape(-1, *f.shape) for f in schema.context}
        masks = {
            mask_name(schema, rows): observations[name] for name, rows in self._row_masks.items()
        }
        first = next(iter(masks.values()))
        steps = TensorDict({self._env_schema.key: unpad_graphs(schema, fields, masks)}, len(first))
        shape = steps.batch_size
        if isinstance(group, SlotGroup):
            node = observations[_NODE_OF_AGENT].long()
            slots = {"id": torch.where(node < 0, EMPTY, 0), "node": node, "mask": node >= 0}
            steps[group.name], shape = TensorDict(slots, node.shape), node.shape
            for name, path in self._features.items():
                spec = group.observation[path]
                value = observations[name].to(spec.dtype).reshape(*shape, *spec.shape)
                steps[group.key("observation", *path)] = value
        for part in group.parts:
            if part.masked:
                allowed = first.new_ones(*shape, *part.mask_shape, dtype=torch.bool)
                steps[group.key(MASK, *part.path)] = allowed
        return steps

    def _require_whole_numbers(self, observations: Mapping[str, Tensor]) -> None:
        """Frameworks turn integers into floats, and their normalisers then scale them too."""
        floats = [name for name, box in self._boxes.items() if np.dtype(box.dtype).kind == "f"]
        for name in self._boxes:
            if name not in floats and (observations[name] % 1).any():
                raise ValueError(
                    f"The observation's {name!r} must hold whole numbers, and has fractions. "
                    "Normalise only the entries of floats, as with Stable-Baselines3's "
                    f"VecNormalize(env, norm_obs_keys={floats}), and then pass normalize=False."
                )


def _row_mask_key(env_schema: EnvSchema, row_type: Owner) -> str:
    return f"{MASKS}/{mask_name(env_schema.graph, row_type)}"


def _lone(spec: TensorSpec) -> spaces.Box:
    """One value gets an axis, as frameworks fail on a ``Box`` without any."""
    return to_box(spec) if spec.shape else to_box(spec, 1)


def _flags(count: int) -> spaces.Box:
    return spaces.Box(0, 1, (count,), np.int8)


class PaddedNetwork(nn.Module):
    """Runs a :class:`Policy` on padded observations. The framework chooses from its outputs.

    Its scaling is fitted once, to seeded random play. So every copy that a framework makes has the
    same, whether it collects, learns or is a target.

    Attributes:
        width: that of an agent's embedding.
        options: the size of the action space if the action is one selection, and else 0.
    """

    def __init__(
        self,
        space: Space,
        env: EnvSource,
        group: str | None,
        encoder: EncoderChoice,
        normalize: bool,
    ) -> None:
        super().__init__()
        if isinstance(env, EnvBase) or not callable(env):
            env_schema = EnvSchema.of(env)
        else:
            env_schema = EnvSchema.of(made := env())
            close(made)
        networks = Networks(
            env_schema, NetworkOptions(encoder), shared_groups=False, normalize=normalize
        )
        self.policy = networks.actor(env_schema.group(group), share=None).network
        self.format = _format_of(space, env_schema, self.policy.group)
        self.width, part = self.policy.trunk.width, self.policy.group.parts[0]
        is_selection = part.kind == "selection" and not part.path
        self.options = int(self.format.actions.discrete[part].counts) if is_selection else 0
        if (normalizer := Normalizer(self, env_schema)).is_used:
            normalizer.fit_once(_random_steps(env))

    def forward(self, observations: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Each agent's ``[width]`` embedding, and the outputs of the head if there is one.

        A selection has a score for each action. What is gone or illegal has zeros.
        """
        flat, trunk = FlatSteps(self.format.steps(observations)), self.policy.trunk
        agents = flat.agents(trunk)
        distribution = self.policy.distribution(agents, flat.encoded(trunk))
        embedded = distribution.embedded
        outputs = embedded.hidden.new_zeros(len(agents), self.options)
        for choice in distribution.independent.values():
            if self.options:
                legal, scores = choice.head.scores(embedded)
                outputs = outputs.index_put(
                    (legal.choices.segment_ids, legal.action), scores.to(outputs)
                )
                outputs = outputs * agents.take(observations[MASK].view(*agents.shape, -1))
            else:
                outputs = choice.head.unit_outputs(embedded)
        return agents.in_slots(embedded.hidden).flatten(1), agents.in_slots(outputs).flatten(1)


def _random_steps(env: EnvSource) -> TensorDictBase:
    try:
        with seeded(0), ExitStack() as cleanup:
            played = copy.deepcopy(env) if isinstance(env, EnvBase) else env()
            cleanup.callback(close, played)
            played.set_seed(0)
            return played.rollout(_MEASURED_STEPS, RandomPolicy(played), break_when_any_done=False)
    except Exception as error:
        error.add_note(
            "A copy of env is played to measure its features. Pass a function that makes the env "
            "as you train on it, or normalize=False."
        )
        raise


def _format_of(space: Space, env_schema: EnvSchema, group: AgentGroup) -> PaddedFormat:
    shapes = {name: box.shape for name, box in getattr(space, "spaces", {}).items()}
    keys = {rows: _row_mask_key(env_schema, rows) for rows in env_schema.graph.row_types}
    if set(keys.values()) <= shapes.keys():
        limits: Limits = {rows: shapes[key][0] for rows, key in keys.items()}
        format = PaddedFormat(env_schema, group, limits)
        if shapes == {name: box.shape for name, box in format.space.items()}:
            return format
    raise ValueError(
        "The observations must be those that to_gymnasium or to_pettingzoo, with max_nodes and "
        f"max_edges, gives for this env and group. They are {shapes or space}."
    )
