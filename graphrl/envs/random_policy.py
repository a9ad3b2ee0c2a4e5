"""Legal random actions."""

from __future__ import annotations

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from graphrl.actions.env_schema import Layout
from graphrl.actions.legal import Deciders


class RandomPolicy(TensorDictModuleBase):
    """Writes a uniformly random legal action for every agent of ``env``.

    Unlike TorchRL's, it reads the graph and the masks.
    """

    def __init__(self, env: EnvBase) -> None:
        super().__init__()
        self._layout = layout = Layout.of(env)
        self.in_keys = list(dict.fromkeys(k for g in layout.groups for k in layout.in_keys(g)))
        self.out_keys = [g.key("action", *p.path) for g in layout.groups for p in g.parts]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        layout = self._layout
        graphs = layout.read_graphs(tensordict)
        for group in layout.groups:
            deciders = Deciders(tensordict, graphs, group)
            for part in group.parts:
                tensordict.set(group.key("action", *part.path), deciders.random_action(part))
        return tensordict
