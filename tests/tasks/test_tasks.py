import itertools
from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch

import graphrl as gr
from benchmarks.results.rules import planned_delay
from benchmarks.results.solvers import highs
from graphrl.tasks import JobShop, Routing, Swarm, VertexCover, shops
from graphrl.tasks.job_shop import reference as schedules
from graphrl.tasks.routing.env import Network
from graphrl.tasks.routing.reference import best_links
from graphrl.tasks.swarm.reference import Repulsion
from graphrl.tasks.vertex_cover import reference as covers

JOBS = [[(0, 3), (1, 2)], [(1, 4), (0, 1)]]


def optimum(graph):
    return len(graph) - highs(graph, seconds=600)


@pytest.mark.parametrize(
    "task",
    [
        partial(VertexCover, 10),
        *(partial(Swarm, 2, 4.0, egocentric=flag) for flag in (False, True)),
        *(partial(Routing, 6, ticks=3, link_state=flag) for flag in (False, True)),
    ],
)
def test_tasks_pass_the_checker(task):
    gr.check_env(task, episodes=2)


def test_the_cover_checker_and_greedy():
    graph = nx.Graph([(0, 1), (0, 2), (0, 3), (1, 4), (2, 5), (3, 6)])  # the hub is a trap
    assert covers.greedy(graph) == [1, 2, 3]
    assert covers.check(graph, [1, 2, 3]) == 3
    with pytest.raises(ValueError, match="between 3 and 6"):
        covers.check(graph, [0, 1, 2])


def test_greedy_takes_the_highest_degree_only_while_there_is_no_leaf():
    # Without its hub, the fan is the path a-b-c-d-e. Its leaves ask for b and d.
    fan = nx.path_graph("abcde")
    fan.add_edges_from(("hub", node) for node in "abcde")
    assert covers.greedy(fan) == ["hub", "b", "d"]
    assert covers.greedy(nx.Graph([(0, 0), (0, 1), (2, 3)])) == [0, 3]


@pytest.mark.parametrize("seed", range(5))
def test_greedy_is_exact_on_a_tree_and_on_a_cycle_with_trees_on_it(seed):
    graph = nx.barabasi_albert_graph(80, 1, seed)
    assert covers.check(graph, covers.greedy(graph)) == optimum(graph)
    graph.add_edge(78, 79)
    found = gr.solve(gr.RandomPolicy(VertexCover()), VertexCover, graph)
    assert found.baseline == optimum(graph) < found.objective


def test_a_cover_episode_shrinks_and_returns_the_nodes_left_out():
    env = VertexCover(12)
    steps = env.rollout(99)[0]
    assert (steps["next", "graph", "x"].lengths() < steps["graph", "x"].lengths()).all()
    assert steps["next", "reward"].sum() == steps["graph", "x"].lengths()[0] - len(steps)


@pytest.mark.parametrize(
    ("edges", "size"), [([], 0), ([("a", "a"), ("a", "b")], 1), (nx.cycle_graph("abcde").edges, 3)]
)
def test_sampling_finds_small_minimum_covers(edges, size):
    found = gr.solve(gr.RandomPolicy(VertexCover()), VertexCover, nx.Graph(edges), samples=20)
    assert found.objective == len(found.solution) == size


def test_the_schedule_checker_and_rule():
    assert schedules.most_work_remaining(JOBS) == [[0, 4], [0, 4]]
    assert schedules.check(JOBS, [[0, 4], [0, 4]]) == 6
    with pytest.raises(ValueError, match="Machine 1 runs two"):
        schedules.check(JOBS, [[0, 3], [0, 4]])
    with pytest.raises(ValueError, match="Job 1 starts"):
        schedules.check(JOBS, [[0, 4], [0, 3]])


def test_sampled_schedules_reach_the_best_of_all_orders():
    jobs = shops.generate(np.random.default_rng(1), 3, 3)

    def makespan(order):
        ends, free, left = [0] * 3, [0] * 3, list(map(iter, jobs))
        for job in order:
            machine, duration = next(left[job])
            ends[job] = free[machine] = max(ends[job], free[machine]) + duration
        return max(ends)

    best = min(map(makespan, set(itertools.permutations([0, 1, 2] * 3))))
    assert gr.solve(gr.RandomPolicy(JobShop()), JobShop, jobs, samples=64).objective == best


def test_uneven_shops_with_revisits_and_empty_operations_are_scheduled():
    jobs = [[(2, 3), (2, 0), (0, 1)], [(2, 4)], []]
    assert gr.solve(gr.RandomPolicy(JobShop()), JobShop, jobs, samples=64).objective == 7


def test_a_shops_return_ranks_schedules_by_makespan():
    jobs, policy = shops.generate(np.random.default_rng(0), 5, 5), gr.RandomPolicy(JobShop())
    found = [gr.solve(policy, JobShop, jobs, seed=seed) for seed in range(5)]
    returns, makespans = np.array([(one.episode_return, one.objective) for one in found]).T
    assert np.corrcoef(returns, makespans)[0, 1] == pytest.approx(-1)
    assert [one.extras["makespan"] for one in found] == makespans.tolist()


def test_robots_that_meet_head_on_collide_once_and_arrive(monkeypatch):
    starts = np.array([[0.0, 0], [2, 0], [0, 9], [9, 9]])
    goals = np.array([[2.0, 0], [0, 0], [1, 9], [8, 9]])
    monkeypatch.setattr("graphrl.tasks.swarm.env.generate", lambda *_: (starts.copy(), goals))
    result = gr.evaluate(Repulsion(strength=0), partial(Swarm, 2), episodes=1)
    assert result.extras == {"arrived": [1], "collisions": [0.25]}
    careful = gr.evaluate(Swarm.baseline, partial(Swarm, 2), episodes=1)
    assert careful.extras == {"arrived": [1], "collisions": [0]}

    def stand(step):
        return step.set(("agents", "action"), torch.zeros(1, 2, 2))

    assert gr.evaluate(stand, partial(Swarm, 2), episodes=1).extras["arrived"] == [0]


def test_three_packets_queue_for_one_shortest_path(monkeypatch):
    hops = nx.floyd_warshall_numpy(nx.cycle_graph(5)).astype(int)
    network = Network(hops == 1, hops, np.array([[0, 0, 2]] * 3))
    monkeypatch.setattr("graphrl.tasks.routing.env.generate", lambda *_: network)
    shortest_path = partial(best_links, weights=(1, 0, 0, 0, 0))
    result = gr.evaluate(shortest_path, partial(Routing, link_state=False), episodes=1)
    assert result.agent_returns == {"agents": [-2, -3, -4]}
    assert result.extras == {"delay": [3], "delivered": [1]}
    # At best, one of them goes the other way round the ring.
    result = gr.evaluate(Routing.baseline, partial(Routing, link_state=True), episodes=1)
    assert sorted(result.agent_returns["agents"]) == [-3, -3, -2]
    assert planned_delay(network) == 8 / 3


@pytest.mark.parametrize("task", [Routing, Swarm])
def test_a_baseline_is_a_policy_for_a_single_env_too(task):
    assert task().rollout(500, task.baseline)[-1]["next", "terminated"]
