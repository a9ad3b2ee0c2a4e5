"""Envs as people write them for plain TorchRL, Gymnasium and PettingZoo. None knows graphrl."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from torch_geometric.data import Data
from torchrl.data import Bounded, Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase

STEPS = 4


class Seeded(EnvBase):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def _set_seed(self, seed):
        assert 0 <= seed < 2**31  # as in many simulators
        self.generator.manual_seed(seed)

    def _reset(self, tensordict):
        self.time = 0
        return self.draw()

    def _step(self, tensordict):
        rewards = self.rewards(tensordict)
        self.time += 1
        done = torch.tensor([self.time == STEPS])
        return self.draw().update(rewards).update({"done": done, "terminated": done.clone()})


class GraphTensors(Seeded):
    """Pays 1 a step for the sign of the mean feature of a graph whose size changes."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(graph=self.graph_spec())
        self.action_spec, self.reward_spec = Categorical(2), Unbounded((1,))

    def graph_spec(self):
        return Composite(x=Unbounded((-1, 1)), edge_index=Unbounded((2, -1), dtype=torch.int64))

    def draw(self):
        nodes = int(torch.randint(2, 5, (), generator=self.generator))
        self.x = torch.randn(nodes, 1, generator=self.generator)
        edge_index = torch.randint(nodes, (2, nodes), generator=self.generator)
        return TensorDict(graph=TensorDict(x=self.x, edge_index=edge_index))

    def rewards(self, step):
        return {"reward": (step["action"] == (self.x.mean() > 0)).float().view(1)}


class DataObjects(GraphTensors):
    def graph_spec(self):
        return NonTensor(shape=())

    def draw(self):
        return TensorDict().set_non_tensor("graph", Data(**super().draw()["graph"]))


class DenseGroups(Seeded):
    """A server earns 1 a step for action 1. Two clients each earn 1 for echoing a feature."""

    def __init__(self):
        super().__init__()

        def groups(name, server, clients):
            return Composite(
                server=Composite({name: server}, shape=(1,)),
                clients=Composite({name: clients}, shape=(2,)),
            )

        self.observation_spec = groups("observation", Unbounded((1, 9)), Unbounded((2, 3)))
        self.action_spec = groups("action", Categorical(3, (1,)), Bounded(-1, 1, (2, 1)))
        self.reward_spec = groups("reward", Unbounded((1, 1)), Unbounded((2, 1)))

    def draw(self):
        server, self.x = (torch.rand(s, generator=self.generator) for s in ((1, 9), (2, 3)))
        return TensorDict(
            server=TensorDict({"observation": server}, [1]),
            clients=TensorDict({"observation": self.x}, [2]),
        )

    def rewards(self, step):
        return {
            ("server", "reward"): (step["server", "action"] == 1).float().view(1, 1),
            ("clients", "reward"): 1 - (step["clients", "action"] - self.x[:, :1]).abs(),
        }


class Lights(ParallelEnv):
    """Each of four lights on a ring earns 1 a step for the bit of the one before it."""

    metadata = {}
    edge_index = np.array([[0, 1, 2, 3], [1, 2, 3, 0]])

    def __init__(self):
        self.possible_agents = [f"light_{number}" for number in range(4)]
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def draw(self):
        self.bits = self.rng.integers(2, size=4)
        shuffled = self.rng.permutation(4)
        return {self.possible_agents[i]: np.float32([self.bits[i], 0, 0]) for i in shuffled}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return self.draw(), {agent: {} for agent in self.agents}

    def step(self, actions):
        names = self.possible_agents
        rewards = {name: float(actions[name] == self.bits[i - 1]) for i, name in enumerate(names)}
        self.time += 1
        self.agents = [] if self.time == STEPS else self.agents
        ended, cut = dict.fromkeys(names, False), dict.fromkeys(names, not self.agents)
        return self.draw(), rewards, ended, cut, {name: {} for name in names}


class Dials(gym.Env):
    """No graph. It pays up to 1 a step, for two banks of dials at 2 and 8 and a switch at 1."""

    observation_space = spaces.Dict(load=spaces.Box(0, np.inf, (5,)), aim=spaces.Box(-9, 9, (2,)))
    action_space = spaces.Tuple(
        [spaces.Box(0, 10, (10, 1)), spaces.Box(0, 10, (5, 1)), spaces.Box(0, 1, (1, 1), np.int32)]
    )

    def draw(self):
        return {
            n: self.np_random.random(s.shape, np.float32) for n, s in self.observation_space.items()
        }

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.draw(), self.reward(action), False, self.time == STEPS, {}

    def reward(self, action):
        low, high, switch = action
        return float(switch.item() - (abs(low - 2).mean() + abs(high - 8).mean()) / 10)


class OneDial(Dials):
    action_space = spaces.Box(0, 10, (1,))

    def reward(self, action):
        return float(action[0])
