"""An env that observes a NetworkX graph speaks in its labels."""

import networkx as nx
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase

import graphrl as gr
from tests.support import FLAG, PLAIN, Scripted

SPEC = gr.GraphSpec({"x": 1, "free": FLAG}, {"open": FLAG}, {"goal": gr.NodeIndex()})


def town(a, b, c):
    """The path a - b - c, where only c is free and only b - c is open."""
    graph = nx.Graph(goal=b)
    graph.add_nodes_from((name, {"x": x, "free": name == c}) for x, name in enumerate([a, b, c]))
    graph.add_edges_from([(a, b, {"open": False, "unused": "text"}), (b, c, {"open": True})])
    return graph


@pytest.mark.parametrize("labels", [(2, 0, 1), "xyz", [(0, 0), (0, 1), (1, 1)]])
def test_agents_references_and_selections_go_by_label(labels):
    a, b, c = labels
    action = {"node": gr.SelectNode(mask="free"), "edge": gr.SelectEdge(mask="open")}
    observation = gr.Observation(town(*labels), {"p": b, "q": c}, features={"p": a, "q": None})
    agents = gr.Agents(action, 2, observation=gr.NodeIndex())
    env = Scripted([observation] * 2, spec=SPEC, agents=agents)
    step = env.rollout(1)[0]
    assert step["graph", "edge_index"].tolist() == [[0, 1, 1, 2], [1, 2, 0, 1]]
    assert step["graph", "goal"] == 1
    assert step["agents", "node"].tolist() == [1, 2]
    assert step["agents", "observation"].tolist() == [0, -1]
    expected = {"p": {"node": c, "edge": (b, c)}, "q": {"node": c, "edge": (c, b)}}
    assert env.taken == [expected]
    assert gr.Controller(gr.GraphActor(env))(observation) == expected


def test_values_for_each_node_or_edge_come_by_label():
    action = [gr.PerNode(Categorical(9)), gr.PerEdge(Categorical(9))]
    env = Scripted([gr.Observation(town(*"xyz"))] * 2, spec=SPEC, action=action)
    taken = env.rollout(1, gr.RandomPolicy(env))[0]["action"]
    nodes, edges = env.taken[0]
    assert list(nodes.items()) == list(zip("xyz", taken["0"].concat().tolist(), strict=True))
    assert list(map("".join, edges)) == ["xy", "yz", "yx", "zy"]


def test_a_missing_attribute_or_node_is_named():
    agents = gr.Agents(Categorical(2), 1)
    with pytest.raises(ValueError, match="node 0 has no attribute 'x'"):
        Scripted([gr.Observation(nx.path_graph(2), {})], agents=agents).reset()
    with pytest.raises(ValueError, match=r"Agent 'p' .*: 0 is not the label of a node"):
        Scripted([gr.Observation(town(*"xyz"), {"p": 0})], spec=SPEC, agents=agents).reset()


class Paths(gr.BatchedGraphEnv):
    def __init__(self, num_envs=2, first_label=0):
        super().__init__(PLAIN, action=gr.SelectNode(), num_envs=num_envs)
        self.graph = nx.disjoint_union_all(nx.path_graph(2) for _ in range(num_envs))
        for node, attributes in self.graph.nodes(data=True):
            attributes.update(x=node, batch=node // 2)
        self.graph = nx.convert_node_labels_to_integers(self.graph, first_label)

    def new_episodes(self, which):
        pass

    def observe(self):
        return gr.Observation(self.graph)

    def act(self, action):
        return gr.Outcome(terminated=True)


def test_a_batched_env_numbers_its_nodes():
    graphs = Paths().reset()["graph"]
    assert [x.flatten().tolist() for x in graphs["x"].to_list()] == [[0, 1], [2, 3]]
    assert [edges.tolist() for edges in graphs["edge_index"].to_list()] == [[[0, 1], [1, 0]]] * 2
    with pytest.raises(ValueError, match="must be 0, 1, 2"):
        Paths(first_label=1).reset()


class Stateless(EnvBase):
    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(graph=NonTensor(()))
        self.action_spec, self.reward_spec = Categorical(2), Unbounded((1,))

    def _reset(self, tensordict):
        return TensorDict(done=torch.tensor([False])).set_non_tensor("graph", town(*"xyz"))

    def _step(self, tensordict):
        reward = torch.tensor([float(tensordict["graph"].nodes["z"]["x"])])
        following = TensorDict(done=torch.tensor([True]), reward=reward)
        return following.set_non_tensor("graph", tensordict["graph"])

    def _set_seed(self, seed):
        pass


def test_a_torchrl_env_gets_its_own_graph_back():
    def make_env():
        return Stateless().append_transform(gr.PackGraphs(SPEC))

    assert gr.evaluate(gr.GraphActor(make_env()), make_env, episodes=2).returns == [2, 2]
