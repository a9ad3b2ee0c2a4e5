"""What runs the policy of a controller: torch, or ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphrl.agents.core import ActionPart, AgentGroup, AgentRows
from graphrl.envs.stepper import Actions, Observed
from graphrl.inference.export import checked_model
from graphrl.inference.plain_model import PlainModel, port_name
from graphrl.policy.steps import PolicyLike, call, with_known_graphs
from graphrl.specs.fields import Key, as_array, as_key

Recalled = Mapping[str | None, Sequence[Tensor | None]]
"""For each group with memory, the state of each agent, or None for one that is new."""
Answer = tuple[Actions, dict[str | None, Tensor]]
"""The legal actions and, for each group with memory, the ``[agents, width]`` next states."""
_OnnxState = tuple[PlainModel, bytes, Sequence[AgentGroup]]


class TorchRuntime:
    """Calls any policy on a step."""

    def __init__(
        self, policy: PolicyLike, greedy: bool | None, graph_key: Key, groups: Sequence[AgentGroup]
    ) -> None:
        self._policy, self._graph_key, self._groups = policy, graph_key, groups
        self._explore = None if greedy is None else not greedy

    @torch.no_grad()
    def __call__(self, observed: Observed, recalled: Recalled) -> Answer:
        step = observed.as_step(self._graph_key, None, {})
        for name, states in recalled.items():
            agents = observed.agents[name]
            is_known = torch.tensor([state is not None for state in states], dtype=torch.bool)
            step[agents.group.key("is_init")] = ~agents.place(is_known.unsqueeze(1))
            if is_known.any():
                rows = _with_zeros_for_new(states, next(len(s) for s in states if s is not None))
                step[agents.group.key("next_memory")] = agents.place(rows)
        flat = with_known_graphs(step, self._graph_key, observed.graphs)
        step = call(self._policy, flat, self._explore).steps
        actions = {group.name: observed.take_action(group.name, step) for group in self._groups}
        return actions, {name: observed.agents[name].read(step, "next_memory") for name in recalled}


class OnnxRuntime:
    """Runs the exported policy on the arrays of an observation, with torch's number of threads."""

    def __init__(
        self, policy: PolicyLike, greedy: bool | None, graph_key: Key, groups: Sequence[AgentGroup]
    ) -> None:
        model, serialized = checked_model(policy, greedy)
        self.__setstate__((model, serialized, groups))

    def __getstate__(self) -> _OnnxState:
        """A session cannot be copied, so a copy starts its own."""
        return self._model, self._serialized, self._groups

    def __setstate__(self, state: _OnnxState) -> None:
        import onnxruntime

        self._model, self._serialized, self._groups = state
        self._policies, options = list(self._model.policies), onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        providers = ["CPUExecutionProvider"]
        self.session = onnxruntime.InferenceSession(self._serialized, options, providers)

    def inputs(self, observed: Observed, recalled: Recalled) -> dict[str, np.ndarray]:
        rows = dict(observed.graphs.values)
        for policy in self._policies:
            agents, key = observed.agents[policy.group.name], policy.group.key
            for path, node_type in policy.trunk.observed_types.items():
                agents.batch_rows(agents.features[path], node_type)  # refuses a node outside
            of_group = {("observation", *path): value for path, value in agents.features.items()}
            of_group |= {("action_mask", *path): mask for path, mask in agents.masks.items()}
            if agents.node is not None:
                of_group["node",] = agents.node
            if (states := recalled.get(policy.group.name)) is not None:
                of_group["memory",] = _with_zeros_for_new(states, policy.trunk.width)
            rows |= {as_key(key(*names)): value for names, value in of_group.items()}
        return {
            port_name(key): as_array(rows[key][0] if port.size is None else rows[key])
            for key, port in self._model.ports.items()
        }

    def __call__(self, observed: Observed, recalled: Recalled) -> Answer:
        arrays = self.session.run(None, self.inputs(observed, recalled))
        outputs = dict(zip(self._model.outputs, arrays, strict=True))

        def read(agents: AgentRows, *names: str) -> Tensor:
            return torch.from_numpy(outputs[as_key(agents.group.key(*names))])

        def read_part(part: ActionPart, agents: AgentRows) -> Tensor:
            return read(agents, "action", *part.path).view((part.units(agents), *part.format.shape))

        actions = {g.name: observed.legal_action(g.name, read_part) for g in self._groups}
        states = {name: read(observed.agents[name], "next_memory") for name in recalled}
        return actions, {name: torch.atleast_2d(state) for name, state in states.items()}


RUNTIMES: dict[str, type[TorchRuntime | OnnxRuntime]] = {"torch": TorchRuntime, "onnx": OnnxRuntime}


def _with_zeros_for_new(states: Sequence[Tensor | None], width: int) -> Tensor:
    zeros = torch.zeros(width)
    rows = [zeros if state is None else state for state in states]
    return torch.stack(rows) if rows else torch.zeros(0, width)
