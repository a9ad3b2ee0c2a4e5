"""TorchRL's losses for a discrete choice, with a value for each legal option.

The stock losses read a table of all agents by all actions. For agents that each choose among a
few of a large graph's edges, that table is nearly all padding.
"""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import DiscreteSACLoss, DQNLoss, LossModule, QMixerLoss, distance_loss

from graphrl.agents.legal import PASS, LegalActions
from graphrl.agents.rows import AgentRows
from graphrl.policy.q import GraphQ


def _with(weights: TensorDictBase, network: Any) -> Any:
    return weights.to_module(network, preserve_module_state=False)


def _value_of(action: Tensor, options: LegalActions, values: Tensor) -> Tensor:
    return options.choices.sum(values * options.taken(action))


def _taken_value(
    q: GraphQ, weights: TensorDictBase, steps: TensorDictBase, turns: bool = False
) -> Tensor:
    """``[*batch]``, or ``[*batch, capacity]`` for a group."""
    with _with(weights, q):
        agent_rows, options, values = q._values(steps, turns)
    action = agent_rows.read(steps, "action").reshape(-1).masked_fill(~agent_rows.acts, PASS)
    return agent_rows.place(_value_of(action, options, values))


def _target(loss: LossModule, steps: TensorDictBase, next_value: Tensor) -> Tensor:
    return loss.value_estimator.value_estimate(steps, next_value=next_value).squeeze(-1)


def _mean(loss: LossModule, values: Tensor, steps: TensorDictBase) -> Tensor:
    """The mean over the agents that acted, weighted as prioritized replay asks."""
    weights = loss._maybe_get_priority_weight(steps)
    return loss._reduce_loss(values, tensordict=steps, reduction="mean", weights=weights)


def _td_loss(loss: LossModule, steps: TensorDictBase, value: Tensor, target: Tensor) -> TensorDict:
    steps.set(loss.tensor_keys.priority, (value - target).detach().square().unsqueeze(-1))
    return TensorDict(loss=_mean(loss, distance_loss(value, target, loss.loss_function), steps))


class OptionDQNLoss(DQNLoss):
    """Double DQN.

    Attributes:
        turns: whether the agents take turns. To wait is then an action with a value of its own.
    """

    turns = False

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        q, following, turns = self.value_network, tensordict["next"], self.turns
        value = _taken_value(q, self.value_network_params, tensordict, turns)
        with torch.no_grad():
            with _with(self.value_network_params, q):
                agent_rows, options, values = q._values(following, turns)
            with _with(self.target_value_network_params, q):
                _, target_options, target_values = q._values(following, turns)
            next_value = _value_of(options.best(values), target_options, target_values)
            target = _target(self, tensordict, agent_rows.place(next_value).unsqueeze(-1))
        return _td_loss(self, tensordict, value, target)


class OptionQMixerLoss(QMixerLoss):
    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        q, following = self.local_value_network, tensordict["next"]
        taken = _taken_value(q, self.local_value_network_params, tensordict)
        value = self._mix(self.mixer_network_params, tensordict, taken).squeeze(-1)
        with torch.no_grad():
            with _with(self.target_local_value_network_params, q):
                agent_rows, options, values = q._values(following)
            best = agent_rows.place(options.choices.max(values))
            target = _target(
                self, tensordict, self._mix(self.target_mixer_network_params, following, best)
            )
        return _td_loss(self, tensordict, value, target)

    def _mix(self, weights: TensorDictBase, steps: TensorDictBase, values: Tensor) -> Tensor:
        steps = steps.copy().set(self.tensor_keys.local_value, values.unsqueeze(-1))
        with _with(weights, self.mixer_network):
            return self.mixer_network(steps)[self.tensor_keys.global_value]


class OptionSACLoss(DiscreteSACLoss):
    """Aims at an entropy that each state's legal options can reach. TorchRL's is one number.

    Attributes:
        entropy_share: that aim, as a share of the entropy of a uniform choice.
    """

    entropy_share: float

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        with torch.no_grad():
            following = tensordict["next"]
            values = self._q_values(self.target_qvalue_network_params, following)
            agent_rows, _, soft_value, _ = self._soft_value(following, values.amin(0))
            target = _target(self, tensordict, agent_rows.place(soft_value).unsqueeze(-1))
        values = self._q_values(self.qvalue_network_params, tensordict)
        agent_rows, options, soft_value, entropy = self._soft_value(
            tensordict, values.detach().amin(0)
        )
        action = agent_rows.read(tensordict, "action")
        taken = torch.stack([agent_rows.place(_value_of(action, options, own)) for own in values])
        tensordict.set(self.tensor_keys.priority, (taken - target).detach().abs().amax(0))
        distance = distance_loss(taken, target.expand_as(taken), self.loss_function).sum(0)
        aim = self.entropy_share * options.choices.lengths.clamp(min=1).log()
        return TensorDict(
            loss_qvalue=_mean(self, distance, tensordict),
            loss_actor=_mean(self, agent_rows.place(-soft_value), tensordict),
            loss_alpha=_mean(self, self.log_alpha * agent_rows.place(entropy - aim), tensordict),
            alpha=self._alpha,
            entropy=agent_rows.place(entropy).mean(),
        )

    def _q_values(self, weights: TensorDictBase, steps: TensorDictBase) -> Tensor:
        """``[networks, options]``."""
        values = []
        for own in weights.unbind(0):
            with _with(own, self.qvalue_network):
                values.append(self.qvalue_network._values(steps)[2])
        return torch.stack(values)

    def _soft_value(
        self, steps: TensorDictBase, values: Tensor
    ) -> tuple[AgentRows, LegalActions, Tensor, Tensor]:
        """Each agent's expected value with its entropy bonus, and its entropy."""
        with _with(self.actor_network_params, self.actor_network):
            dist = self.actor_network.get_dist(steps)
        (choice,) = dist.parts.values()
        expected = choice.options.choices.sum(choice.log_probs.exp() * values)
        entropy = choice.entropy()
        return dist.agent_rows, choice.options, expected + self._alpha * entropy, entropy.detach()
