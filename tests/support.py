"""Graphs, envs and comparisons that many tests share."""

import multiprocessing
from contextlib import contextmanager

import numpy as np
import torch
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack
from tensordict.utils import is_non_tensor
from torch.profiler import ProfilerActivity, profile
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import graphrl as gr
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import build_learner
from graphrl.policy.networks import NetworkOptions, Networks

FLAG = Binary(1, dtype=torch.bool)
PLAIN = gr.GraphSpec(nodes={"x": 1})
RICH = gr.GraphSpec(
    nodes={"x": 2, "kind": Categorical(3), "parent": gr.NodeIndex()},
    edges={"edge_attr": 2},
    context={"clock": 1},
)
LOCAL = {"reverse": False, "whole": None, "derived": ()}
"""An encoder's settings with which a node learns only what messages bring along the edges."""
seeds = st.integers(0, 2**16)
# Few sizes, so that they often agree.
sizes = st.lists(st.sampled_from([0, 1, 3, 3, 6]), min_size=1, max_size=6)


def plain(values, edges=((), ())):
    x = torch.tensor(values, dtype=torch.float32).reshape(-1, 1)
    return TensorDict(x=x, edge_index=torch.tensor(edges, dtype=torch.int64))


def rich(nodes):
    edges = 2 * nodes
    return TensorDict(
        x=torch.randn(nodes, 2),
        kind=torch.randint(3, (nodes,)),
        parent=torch.randint(-1, nodes, (nodes,)),
        edge_index=torch.randint(max(nodes, 1), (2, edges)),
        edge_attr=torch.randn(edges, 2),
        clock=torch.rand(1),
    )


def steps(graphs):
    return lazy_stack([TensorDict(graph=graph) for graph in graphs])


def transitions(counts):
    """Steps on graphs of the given sizes, each with a next graph one larger."""
    return lazy_stack(
        [
            TensorDict(graph=rich(n), next=TensorDict(graph=rich(n + 1), reward=torch.randn(1)))
            for n in counts
        ]
    )


def as_lists(td):
    """Nested lists of dicts of plain values, whether the steps are lazy, dense or packed."""
    if td.ndim:
        return [as_lists(step) for step in td.unbind(0)]

    def entries(node):
        if is_non_tensor(node):
            return node.data
        if isinstance(node, TensorDict | LazyStackedTensorDict):
            return {key: entries(node.get(key)) for key in sorted(node.keys())}
        value = node.concat() if isinstance(node, gr.Ragged) else node
        return value.dtype, tuple(value.shape), value.tolist()

    return entries(td)


def randomize(module):
    """A new module's outputs are near zero, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, 0.3)
    return module


def zero(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
    return module


def learner_of(algorithm, env, **encoder):
    options = NetworkOptions(encoder or {"hidden": 16})
    return build_learner(algorithm, Networks(EnvSchema.of(env), options, algorithm.shared_groups))


@contextmanager
def starting_workers_by(method):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(before, force=True)


def allocations(function):
    """The bytes that each of torch's operations in ``function`` allocates."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        function()
    return [event.self_cpu_memory_usage for event in profiled.events()]


class Scripted(gr.GraphEnv):
    """Plays back observations and outcomes, and notes the actions."""

    def __init__(self, observations, outcomes=None, spec=PLAIN, **declaration):
        super().__init__(spec, **declaration)
        self.observations = observations
        self.outcomes = outcomes or [gr.Outcome()] * (len(observations) - 2) + [
            gr.Outcome(terminated=True)
        ]

    def new_episode(self):
        self.t, self.taken = 0, []

    def observe(self):
        return self.observations[self.t]

    def act(self, action):
        self.taken.append(action)
        self.t += 1
        return self.outcomes[self.t - 1]


def seen(values, edges=(), **rest):
    """An observation with an agent on each node, from each agent's feature by id."""
    rows = {agent: row for row, agent in enumerate(values)}
    edge_index = np.array([[rows[a], rows[b]] for a, b in edges], int).reshape(-1, 2).T
    return gr.Observation({"x": list(values.values()), "edge_index": edge_index}, rows, **rest)


def cast(observations, outcomes=None, capacity=3, action=None, **options):
    agents = gr.Agents(Categorical(2) if action is None else action, capacity, **options)
    return Scripted(observations, outcomes, agents=agents)


class Drift(gr.GraphEnv):
    """Starts at three nodes and changes size at random, so stacks are sometimes dense."""

    def __init__(self):
        super().__init__(RICH, action=gr.SelectNode(), extras={"note": str}, max_steps=6)

    def new_episode(self):
        self.nodes = 3
        self.draw()

    def draw(self):
        n, rng = self.nodes, self.rng
        self.graph = {
            "x": rng.normal(size=(n, 2)),
            "kind": rng.integers(3, size=n),
            "parent": rng.integers(-1, n, n),
            "edge_index": rng.integers(n, size=(2, 2 * n)),
            "edge_attr": rng.normal(size=(2 * n, 2)),
            "clock": [n],
        }

    def observe(self):
        return gr.Observation(self.graph, extras={"note": f"{self.nodes} nodes"})

    def act(self, action):
        reward = self.graph["x"][action, 0]
        self.nodes = int(self.rng.choice([1, 3, 3, 5]))
        self.draw()
        return gr.Outcome(reward, terminated=self.rng.random() < 0.25)


class Churn(gr.GraphEnv):
    """Agents are born, die and are truncated at random, and the nodes are shuffled."""

    def __init__(self, capacity=4, action=None, reward="individual"):
        action = Categorical(2) if action is None else action
        super().__init__(PLAIN, agents=gr.Agents(action, capacity, reward=reward), max_steps=7)
        self.capacity, self.team = capacity, reward == "team"

    def new_episode(self):
        self.alive, self.cut = [], set()
        self.births()

    def births(self):
        for name in "abcdef":
            room = len(self.alive) + len(self.cut) < self.capacity
            if room and name not in {*self.alive, *self.cut, *getattr(self, "dead", ())}:
                self.alive += [name] * (self.rng.random() < 0.3)
        self.dead = set()
        order = self.rng.permutation([*self.alive, *sorted(self.cut)]).tolist()
        self.values = {name: self.rng.normal() for name in order}

    def observe(self):
        names = list(self.values)
        return seen(self.values, list(zip(names, names[1:] + names[:1], strict=True)))

    def act(self, action):
        assert set(action) == set(self.alive)
        reward = self.rng.normal() if self.team else {a: self.rng.normal() for a in self.alive}
        fate = {name: self.rng.random() for name in self.alive}
        self.dead = {name for name in fate if fate[name] < 0.2}
        self.cut = {name for name in fate if fate[name] > 0.85}
        self.alive = [name for name in self.alive if name not in self.dead | self.cut]
        self.births()
        return gr.Outcome(reward, terminated=self.rng.random() < 0.1, truncated=self.cut)


class Foreign(EnvBase):
    """A user's own TorchRL env: dynamic specs, agent vectors, and nothing of ours."""

    def __init__(self, counts=(3, 5, 2, 4)):
        super().__init__()
        self.counts = counts
        self.observation_spec = Composite(
            graph=Composite(x=Unbounded((-1, 1)), edge_index=Unbounded((2, -1), dtype=torch.int64)),
            cars=Composite(
                id=Unbounded((-1,), dtype=torch.int64), node=Unbounded((-1,), dtype=torch.int64)
            ),
        )
        self.action_spec = Categorical(2)
        self.reward_spec = Unbounded((1,))

    def emit(self):
        n = self.counts[self.t]
        graph = plain(range(n), [list(range(n - 1)), list(range(1, n))])
        cars = TensorDict(id=10 + torch.arange(n), node=torch.arange(n).flip(0))
        done = torch.tensor([self.t == len(self.counts) - 1])
        return TensorDict(graph=graph, cars=cars, done=done, terminated=done.clone())

    def _reset(self, tensordict):
        self.t = 0
        return self.emit()

    def _step(self, tensordict):
        self.t += 1
        return self.emit().set("reward", torch.ones(1))

    def _set_seed(self, seed):
        pass
