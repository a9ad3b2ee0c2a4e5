"""``Imitation(solutions=...)``."""

from functools import partial

import networkx as nx
import pytest
from torchrl.envs import StepCounter

import graphrl as gr
from graphrl.tasks import TSP
from tests.support import PLAIN

SOLVED = []


class Sorting(gr.GraphEnv, gr.Problem):
    """Take numbers one by one. A solution is their order, and no reward says which is good."""

    def __init__(self, grouped=False):
        who = {"agents": gr.Agents(gr.SelectNode(), 1)} if grouped else {"action": gr.SelectNode()}
        super().__init__(PLAIN, **who)
        self.grouped = grouped

    def new_episode(self, instance):
        self.left, self.taken = instance, []

    def observe(self):
        graph = nx.Graph()
        graph.add_nodes_from((number, {"x": number}) for number in self.left or [0])
        return gr.Observation(graph, {"ada": next(iter(graph))} if self.grouped else None)

    def act(self, action):
        self.taken.append(action["ada"] if self.grouped else action)
        self.left.remove(self.taken[-1])
        return gr.Outcome(terminated=not self.left)

    def read_instance(self, path):
        raise NotImplementedError

    def current_solution(self, index):
        return self.taken

    def check_solution(self, instance, solution):
        if sorted(solution) != sorted(instance):
            raise ValueError("Take each number once.")
        return sum(a != b for a, b in zip(solution, sorted(solution), strict=True))

    def action_towards(self, index, solution):
        number = solution.pop(0)  # it may use its solution up
        return {"ada": number} if self.grouped else number


def numbers(rng):
    return rng.permutation(9)[:3].tolist()


def in_order(instance):
    SOLVED.append(list(instance))
    instance.sort()  # it may change what it is given
    return instance


def counted():
    return Sorting().append_transform(StepCounter())


def train(env=Sorting, solutions=in_order, memory=False, frames=64, **options):
    imitation = gr.Imitation(
        solutions=solutions,
        episodes_per_solution=2,
        frames_per_batch=64,
        minibatch_size=16,
        lr=0.01,
        memory=memory,
    )
    settings = {
        "instances": numbers,
        "validations": 0,
        "num_envs": 4,
        "encoder": {"hidden": 16, "depth": 1},
    }
    return gr.train(env, imitation, frames=frames, **settings | options)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Sorting, {}),
        (Sorting, {"memory": True}),
        (partial(Sorting, True), {}),
        (counted, {"workers": 1}),
    ],
)
def test_a_policy_learns_to_build_the_solutions(env, options):
    run = train(env, frames=512, **options)
    assert gr.evaluate(run.policy, env, instances=[[7, 1, 4], [2, 8, 5]]).extras["objective"] == [
        0,
        0,
    ]


def test_a_listed_instance_is_solved_once_and_stays_as_it_was():
    SOLVED.clear()
    instances = [[2, 1], [4, 3]]
    train(instances=instances)
    assert sorted(SOLVED) == instances == [[2, 1], [4, 3]]


def test_a_run_opens_without_its_solver_and_resumes_only_with_it(tmp_path):
    train(out=tmp_path)
    assert gr.load_run(tmp_path).config["algorithm"]["solutions"] == f"{__name__}:in_order"
    assert train(out=tmp_path, resume=True, frames=128).frames == 128
    with pytest.raises(ValueError, match="solutions"):
        train(out=tmp_path, resume=True, frames=256, solutions=sorted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solutions": [[1, 2]]}, "must be a function"),
        ({"solutions": lambda instance: None}, "gave None"),
        ({"solutions": lambda instance: instance[1:]}, "not feasible: Take each number once"),
        (
            {"env": type("Lost", (Sorting,), {"action_towards": lambda *_: 99})},
            "from Lost.action_towards",
        ),
        (
            {"env": type("Bare", (Sorting,), {"action_towards": gr.Problem.action_towards})},
            "with a method",
        ),
        ({"env": TSP, "instances": None}, "pass instances="),
    ],
)
def test_what_cannot_be_imitated_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        train(**options)
