"""Legal random actions."""

from __future__ import annotations

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from graphrl.agents.core import AgentRows, choose_parts
from graphrl.agents.schema import EnvSchema


class RandomPolicy(TensorDictModuleBase):
    """Writes a uniformly random legal action for every agent of ``env``.

    Unlike TorchRL's, it reads the graph and the masks.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> env = VertexCover(num_envs=4)
        >>> env.rollout(3, gr.RandomPolicy(env))["action"].shape
        torch.Size([4, 3])
    """

    def __init__(self, env: EnvBase | EnvSchema) -> None:
        super().__init__()
        self._env_schema = env_schema = EnvSchema.of(env)
        self.in_keys = list(
            dict.fromkeys(k for g in env_schema.groups for k in env_schema.in_keys(g))
        )
        self.out_keys = [g.key("action", *p.path) for g in env_schema.groups for p in g.parts]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        env_schema = self._env_schema
        graphs = env_schema.read_graphs(tensordict)
        for group in env_schema.groups:
            agents = AgentRows.from_steps(tensordict, graphs, group)
            for part, drawn in choose_parts(agents, lambda part, agents: part.draw(agents)).items():
                tensordict.set(group.key("action", *part.path), part.place(agents, drawn))
        return tensordict
