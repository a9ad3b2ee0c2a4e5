from functools import partial

import numpy as np
import pytest
import torch
from torchrl.data import Bounded, Categorical

import graphrl as gr
from graphrl.tasks import VertexCover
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
    with pytest.raises(ValueError, match=r"'edge_index'.*expected 0 to 1, got 2.*In graph 0"):
        Pairs(edges=((3, 0), (4, 2))).reset()
    with pytest.raises(ValueError, match=r"'edge_index'.*expected 2 to 4, got 1.*In graph 1"):
        Pairs(edges=((0, 3), (1, 1))).reset()
    env = Pairs()
    with pytest.raises(ValueError, match=r"chose edge 1 .* has 1 edges\.\nIn env 1, at step 0"):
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


def test_check_env_finds_an_observe_that_draws_the_state_and_lets_noise_pass():
    class Drawing(Noisy):
        def observe(self):
            seen = super().observe()
            self.__dict__.setdefault("x", np.zeros(2))[:] = seen.graph["x"]
            return seen

        def act(self, action):
            return gr.Outcome(self.x, terminated=super().act(action).terminated)

    class Caching(Drawing):
        act = Noisy.act

    class Drifting(Noisy):
        def observe(self):
            self.age += 1
            return gr.Observation({"x": self.age, "edge_index": [], "batch": [0, 1]})

        def act(self, action):
            return gr.Outcome(terminated=self.age > 2)

    for faulty in (Drawing, Drifting):
        with pytest.raises(ValueError, match="changes the env's state"):
            gr.check_env(faulty, episodes=1)
    gr.check_env(Caching, episodes=1)


class Tickets(gr.BatchedGraphEnv):
    independent_instances = True

    def __init__(self, num_envs=1, fault=None):
        super().__init__(gr.GraphSpec({"x": 1}), action=gr.SelectNode(), num_envs=num_envs)
        self.x, self.fault = np.zeros(num_envs), fault

    def new_episodes(self, which):
        if self.fault == "draws for all":
            self.x = np.where(which, self.rng.random(self.num_envs), self.x)
        else:
            self.x[which.numpy()] = self.rng.random(int(which.sum()))

    def observe(self):
        return gr.Observation({"x": self.x, "edge_index": [], "batch": np.arange(self.num_envs)})

    def act(self, action):
        return gr.Outcome(self.rng.random() if self.fault == "luck" else 1, terminated=True)


@pytest.mark.parametrize("sized", [False, True])
def test_check_env_tests_the_claim_of_independent_instances(sized):
    def check(fault):
        gr.check_env(Tickets(2, fault) if sized else partial(Tickets, fault=fault))

    check(None)
    with pytest.raises(ValueError, match="'x' differs between the places or sizes"):
        check("draws for all")
    with pytest.raises(ValueError, match=r"independent_instances, but act\(\) or observe"):
        check("luck")


@pytest.mark.parametrize("form", [torch.tensor, np.array, list])
def test_a_mask_is_copied_and_obeyed_in_any_form(form):
    flags = [[True, False], [False, True]]
    mask = form(flags)

    class Masked(Pairs):
        def observe(self):
            return gr.Observation(super().observe().graph, action_mask=mask)

    env = Masked(action=Categorical(2))
    assert env.rollout(4, break_when_any_done=False)["action"].tolist() == [[0] * 4, [1] * 4]
    mask[0] = mask[1]
    assert env.rand_action()["action"].tolist() == [0, 1]


def test_a_reward_that_is_text_is_refused():
    class Wordy(VertexCover):
        def act(self, action):
            return gr.Outcome("1.5")

    with pytest.raises(ValueError, match="a reward must be one finite number, got '1"):
        Wordy(num_envs=2).rollout(1)
