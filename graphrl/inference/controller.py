"""Use a policy without TorchRL: observations in, actions out."""

from __future__ import annotations

from typing import Any, Literal

from torch import Tensor
from torchrl.envs import EnvBase

from graphrl.agents.as_json import require_fit
from graphrl.agents.schema import EnvSchema, field_keys, hide
from graphrl.envs.adapter import BareStep, SituationReader
from graphrl.envs.stepper import DeclaredEnv, Observed
from graphrl.inference.evaluation import require_playable
from graphrl.inference.fixed import groups_of, without_fixed
from graphrl.inference.runtimes import RUNTIMES
from graphrl.policy.inputs import InputWatch
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import PolicyLike, in_keys_of
from graphrl.settings import require_flag_or_none, require_known
from graphrl.specs.fields import as_key
from graphrl.specs.leaves import AgentId

Memories = dict[AgentId | None, Tensor]
"""The state of each agent of a group; that of the single agent is under None."""


class Controller:
    """Drives one episode at a time with a trained policy, in eval mode.

    Call it with what ``observe`` would return, and it returns what ``act`` would get. It takes any
    number of agents, obeys their masks, and keeps each one's memory for as long as its id is in
    every observation. Observations may lack the fields that were ``critic_only``. A group that was
    fixed in training, or that the policy does not act for, gets no actions.

    Args:
        policy: such as ``run.policy``.
        env: for an env from ``from_gymnasium`` or ``from_pettingzoo``, that env. The controller
            then takes the bare env's observations, and returns its actions. It does not step the
            env, but reads its ``agents``, ``state()`` and ``action_masks()``, so step the very env
            that you wrapped.
        greedy: take the most likely action. False samples, with torch's global generator. By
            default the policy plays as it validated best.
        runtime: ``"onnx"`` exports the policy as it is now, which takes 10 to 40 seconds, and is
            then several times as fast. It takes what :func:`export` takes, and samples with ONNX
            Runtime's own generator.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> control = gr.Controller(gr.GraphActor(VertexCover()))
        >>> control({"x": [1.0, 1.0], "edge_index": [[0, 1], [1, 0]]}) in (0, 1)
        True
    """

    def __init__(
        self,
        policy: PolicyLike,
        env: EnvBase | None = None,
        *,
        greedy: bool | None = None,
        runtime: Literal["torch", "onnx"] = "torch",
    ) -> None:
        require_playable(policy)
        require_flag_or_none(greedy, "greedy")
        require_known(runtime, RUNTIMES, "runtime")
        policy = without_fixed(policy)
        self._in_keys = set(map(as_key, in_keys_of(policy)))
        whole, networks = _schema_for(policy, env), policies_in(policy)
        hidden = [
            name
            for name, keys in field_keys(whole).items()
            if any(name in network.env_schema.hidden for network in networks)
            and self._in_keys.isdisjoint(keys)
        ]
        env_schema = hide(whole, hidden)
        self._reader = SituationReader(whole if env is None else env, hidden)
        driven = groups_of(policy, whole)
        self._groups = [group for group in env_schema.groups if group.name in driven]
        if not self._groups:
            raise ValueError("The policy writes no action of this env.")
        self._remembering = [
            group.name
            for group in self._groups
            if as_key(group.key("next_memory")) in self._in_keys
        ]
        self._runtime = RUNTIMES[runtime](policy, greedy, env_schema.key, self._groups)
        self._watch = InputWatch(policy)
        self.reset()

    def reset(self) -> None:
        """Begin a new episode: forget all agents and their memory."""
        self._memories: dict[str | None, Memories] = {name: {} for name in self._remembering}
        self._first = True

    def __call__(
        self, observation: Any, info: Any = None, *, terminated: Any = False, truncated: Any = False
    ) -> Any:
        """The action for one observation.

        Args:
            observation: an :class:`Observation`, or just the graph for a single agent. With an
                adapted env, what the bare env gave.
            info: with an adapted env, the ``info`` that came with it, which may hold masks.
            terminated: the agents that the last step ended, if the observation still has them: as
                in :class:`Outcome`, or as PettingZoo's ``step`` gave them. They get no action.
            truncated: the same for those that it truncated.
        """
        bare = BareStep(observation, info, terminated, truncated, self._first)
        if (situation := self._reader.read(bare)) is None:
            return None
        observed = situation.observed
        self._require_masks_obeyed(observed)
        self._watch.check_rows(observed.input)
        before = {
            name: [known.get(agent) for agent in observed.ids_of(name)]
            for name, known in self._memories.items()
        }
        actions, after = self._runtime(observed, before)
        action = self._reader.answer(situation, actions)
        # Last, so that a call that fails changes nothing.
        for name, states in after.items():
            self._memories[name] = dict(zip(observed.ids_of(name), states, strict=True))
        self._first = False
        return action

    def _require_masks_obeyed(self, observed: Observed) -> None:
        for group in self._groups if self._in_keys else ():
            for path, mask in observed.agents[group.name].masks.items():
                if as_key(group.key("action_mask", *path)) not in self._in_keys and not mask.all():
                    raise ValueError("The policy's env had no action_mask, so it cannot obey one.")


def _schema_for(policy: PolicyLike, env: EnvBase | None) -> EnvSchema:
    if env is not None and not isinstance(env, DeclaredEnv):
        raise TypeError(
            "env must be an instance of a GraphEnv, or what from_gymnasium or from_pettingzoo "
            f"returns; got {env!r:.60}. It must be without transforms, which a controller would "
            "not apply. For any other env, leave it out and pass gr.Observation objects."
        )
    if networks := policies_in(policy):
        if env is not None:
            require_fit(networks[0].env_schema, env._declared.env_schema, "The policy")
        return networks[0].env_schema.whole
    if env is None:
        raise TypeError("This policy has no graphrl network to say what it reads. Pass env.")
    return env._declared.env_schema
