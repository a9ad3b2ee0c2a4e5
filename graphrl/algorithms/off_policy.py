"""What the algorithms that learn from replay share."""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, PrioritizedSampler, RandomSampler, TensorDictReplayBuffer
from torchrl.objectives import SoftUpdate, ValueEstimators

from graphrl.actions.env_schema import EnvSchema
from graphrl.algorithms.base import Algorithm, Averages, Learner, descend
from graphrl.algorithms.n_step import STEPS, n_step
from graphrl.modules.reuse import reuse
from graphrl.settings import require_range
from graphrl.specs.groups import AgentGroup
from graphrl.storage.replay import GraphStorage


@dataclass(frozen=True, kw_only=True)
class OffPolicy(Algorithm):
    frames_per_batch: int = 256
    minibatch_size: int = 64
    updates: int = 16
    buffer_size: int = 100_000
    warmup_frames: int = 1000
    n_steps: int = 3
    tau: float = 0.02
    prioritized: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, math.inf, "minibatch_size", "updates", "buffer_size", "n_steps")
        require_range(self, 0, self.buffer_size, "warmup_frames")
        require_range(self, 1e-9, 1, "tau")


class OffPolicyLearner(Learner):
    """Stores each batch, and then descends on one TorchRL loss per group."""

    def _start(
        self, config: OffPolicy, env_schema: EnvSchema, losses: list[Any], device: Any
    ) -> None:
        self.config, self.env_schema = config, env_schema
        self.losses: Any = nn.ModuleList(losses)
        self.to(device)
        self._updaters = [SoftUpdate(loss, tau=config.tau) for loss in losses]
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(trained, config.lr, fused=True)
        self._priorities = torch.ones(config.buffer_size * config.prioritized)
        spec = Composite({env_schema.key: env_schema.spec})
        self.buffer = TensorDictReplayBuffer(
            storage=GraphStorage(config.buffer_size, spec=spec, device=device),
            sampler=_prioritized(config.buffer_size) if config.prioritized else RandomSampler(),
            batch_size=config.minibatch_size,
            # The prioritized sampler would otherwise draw from NumPy's global state.
            generator=torch.default_generator if config.prioritized else None,
        )

    @abc.abstractmethod
    def _loss(
        self, loss: Any, group: AgentGroup, sample: TensorDictBase, stats: Averages
    ) -> Tensor:
        """The group's loss. It leaves the size of the TD error in ``sample["td_error"]``."""

    def _transitions(self, batch: TensorDictBase) -> TensorDictBase:
        """Flat n-step transitions, with only the entries that the losses read."""
        env_schema, batch = self.env_schema, batch.copy()
        seen = ["done", *(key for group in env_schema.groups for key in env_schema.in_keys(group))]
        actions = [group.key("action") for group in env_schema.groups]
        signals = ["reward", "terminated"]
        for group in env_schema.groups:
            group.fill_signals(batch)
            signals += [group.key(name) for name in ("reward", "done", "terminated")]
            for part in group.parts:
                if part.is_one_choice:  # the losses gather with it
                    key = group.key("action", *part.path)
                    batch[key] = batch[key].long()
        following = batch["next"].select(*dict.fromkeys(seen + signals), strict=False)
        batch = batch.select(*dict.fromkeys(seen), *actions).set("next", following)
        return n_step(batch, env_schema.groups, self.config.n_steps, self.config.gamma).reshape(-1)

    def update(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        config, stats = self.config, Averages()
        config._anneal(self.optimizer, progress)
        index = self.buffer.extend(self._transitions(batch))
        if config.prioritized:
            self._prioritize(index, self._priorities.max().expand(len(index)))
            self.buffer.sampler.beta = 0.4 + 0.6 * progress
        for _ in range(config.updates if len(self.buffer) >= config.warmup_frames else 0):
            self._step(self.buffer.sample(), stats)
        return stats.result()

    def _step(self, sample: TensorDictBase, stats: Averages) -> None:
        losses, errors = [], []
        with reuse(weights_fixed=False):
            for loss, group in zip(self.losses, self.env_schema.groups, strict=True):
                alive = sample.get(group.key("mask"), None) if group.name else None
                if alive is not None and not alive.any():
                    continue  # even a zero gradient would move Adam
                own = sample.copy()
                losses.append(self._loss(loss, group, own, stats))
                error = own["td_error"].reshape(len(sample), -1)
                if alive is not None and error.shape == alive.shape:
                    error = error * alive
                errors.append(error.amax(1))
        if not losses:
            return
        total = torch.stack(losses).sum()
        stats.add(None, grad_norm=descend(self.optimizer, total, self.config.max_grad_norm))
        for updater in self._updaters:
            updater.step()
        if self.config.prioritized:
            self._prioritize(sample["index"], torch.stack(errors).amax(0) + 1e-3)

    def _prioritize(self, index: Tensor, priority: Tensor) -> None:
        # The sampler's own state can be saved only with pickle, so keep a copy.
        index = index.cpu()
        self._priorities[index] = priority.cpu()
        self.buffer.update_priority(index, self._priorities[index])

    def replay_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        state = self.buffer.storage._state()
        header = {"storage": state["header"], "writer": self.buffer.writer.state_dict()}
        return header, state["tensors"] | {"priorities": self._priorities[: len(self.buffer)]}

    def load_replay_state(self, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.buffer.storage.load_state_dict({"header": header["storage"], "tensors": tensors})
        self.buffer.writer.load_state_dict(header["writer"])
        if self.config.prioritized and len(self.buffer):
            self._prioritize(torch.arange(len(self.buffer)), tensors["priorities"])


def bind(loss: Any, group: AgentGroup, gamma: float, *names: str) -> Any:
    """Point a loss at a group's entries, and at its n-step discount."""
    names = (*names, "action", "reward", "done", "terminated")
    loss.set_keys(**{name: group.key(name) for name in names})
    loss.make_value_estimator(ValueEstimators.TD0, gamma=gamma)
    loss.value_estimator.set_keys(**{STEPS: group.key(STEPS)})
    loss.loss_mask_key = group.loss_mask_key
    return loss


def _prioritized(size: int) -> PrioritizedSampler:
    try:
        return PrioritizedSampler(size, alpha=0.6, beta=0.4, device="cpu")
    except (ImportError, NameError, RuntimeError, TypeError) as error:
        raise ImportError(
            f"Prioritized replay needs TorchRL's compiled part, which does not load with torch "
            f"{torch.__version__}. Install the pair in constraints.txt, or set prioritized=False."
        ) from error
