import numpy as np
import pytest
import torch
from torchrl.data import Bounded

import graphrl as gr
from tests.support import as_lists


class Pairs(gr.BatchedGraphEnv):
    """Instance i has i + 2 nodes, lasts i + 1 steps, and lists its one edge out of order."""

    def __init__(self, num_envs=2, action=None, edges=((3, 0), (4, 1))):
        spec = gr.GraphSpec({"x": 1, "boss": gr.NodeIndex()}, {"w": 1})
        super().__init__(spec, action=gr.SelectEdge() if action is None else action, num_envs=2)
        self.edges, self.age = edges, torch.zeros(2)

    def new_episodes(self, which):
        self.age[which] = 0

    def observe(self):
        batch = torch.tensor([0, 0, 1, 1, 1])
        graph = {"x": self.age[batch], "boss": [-1, 0, 4, -1, 2], "batch": batch}
        return gr.Observation(graph | {"edge_index": self.edges, "w": [20.0, 10.0]})

    def act(self, action):
        self.taken = action
        self.age += 1
        return gr.Outcome(self.age, terminated=self.age > torch.arange(2))


def test_the_mega_graph_is_cut_into_local_graphs_and_actions_are_mapped_back():
    env = Pairs()
    graph = env.rollout(1)["graph"]
    assert [e.tolist() for e in graph["edge_index"].to_list()] == [[[0], [1]], [[1], [2]]]
    assert graph["w"].concat().flatten().tolist() == [10, 20]
    assert graph["boss"].concat().tolist() == [-1, 0, 2, -1, 0]
    assert env.taken.tolist() == [1, 0]


def test_per_edge_actions_come_back_in_the_authors_order():
    env = Pairs(action=gr.PerEdge(Bounded(0, 9, (1,))))
    action = gr.Ragged.from_list([torch.tensor([[1.0]]), torch.tensor([[2.0]])])
    env.step(env.reset().set("action", action))
    assert env.taken.flatten().tolist() == [2, 1]


def test_a_partial_reset_touches_only_its_instance():
    rollout = Pairs().rollout(4, break_when_any_done=False)
    ages = [
        [x[0].item() for x in part["graph", "x"].to_list()] for part in (rollout, rollout["next"])
    ]
    assert ages == [[0, 0, 0, 0, 0, 1, 0, 1], [1, 1, 1, 1, 1, 2, 1, 2]]


def test_finished_instances_wait_for_the_others():
    rollout = Pairs().rollout(5, break_when_any_done=False, break_when_all_done=True)
    assert rollout["next", "done"][..., 0].tolist() == [[True, True], [False, True]]
    assert as_lists(rollout[0, 1]["next", "graph"]) == as_lists(rollout[0, 0]["next", "graph"])


def test_an_edge_between_instances_and_an_illegal_action_are_refused():
    with pytest.raises(ValueError, match=r"'edge_index'.*node 2 is not in the same instance"):
        Pairs(edges=((3, 0), (4, 2))).reset()
    env = Pairs()
    with pytest.raises(ValueError, match="Env 1 got 1"):
        env.step(env.reset().set("action", torch.tensor([0, 1])))


class Noisy(gr.BatchedGraphEnv):
    """Episodes of 10 and of 2 steps, with new noise in each observation."""

    def __init__(self):
        super().__init__(gr.GraphSpec({"x": 1}), action=gr.SelectNode(), num_envs=2)
        self.age = torch.zeros(2)

    def new_episodes(self, which):
        self.age[which] = 0

    def observe(self):
        return gr.Observation({"x": self.rng.normal(size=2), "edge_index": [], "batch": [0, 1]})

    def act(self, action):
        self.age += 1
        return gr.Outcome(1, terminated=self.age == torch.tensor([10, 2]))


def test_a_partial_reset_leaves_the_noise_of_the_others_so_that_returns_add_up(tmp_path):
    env = Noisy()
    steps = env.rollout(10, break_when_any_done=False)
    assert as_lists(steps[0, 1:]["graph"]) == as_lists(steps[0, :-1]["next", "graph"])
    gr.save_rollout(tmp_path / "steps.safetensors", steps, env)
    dataset = gr.RolloutDataset(tmp_path / "steps.safetensors", gamma=1)
    assert [graph.returns.item() for graph in dataset] == [*range(10, 0, -1), *[2, 1] * 5]


def test_an_env_that_draws_its_state_in_observe_shows_what_act_reads():
    class Drawing(Noisy):
        def observe(self):
            seen = super().observe()
            self.__dict__.setdefault("x", np.zeros(2))[:] = seen.graph["x"]
            return seen

        def act(self, action):
            return gr.Outcome(self.x, terminated=super().act(action).terminated)

    with pytest.warns(UserWarning, match="changes the env's state"):
        steps = Drawing().rollout(6, break_when_any_done=False)
    torch.testing.assert_close(steps["graph", "x"].concat(), steps["next", "reward"].flatten(0, 1))
