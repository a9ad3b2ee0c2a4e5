"""The methods that docs/results.md compares with, on instances with known optima."""

import re

import networkx as nx
import numpy as np
import pytest
from filelock import FileLock
from scipy.spatial.distance import cdist

import graphrl as gr
from benchmarks.results import searches, solvers
from benchmarks.results.__main__ import EXPERIMENTS, PAGE, write_table
from benchmarks.results.experiment import Experiment, run_experiment
from benchmarks.results.rules import Assignment, Steering, planned_delay
from graphrl.integrations.mpe import simple_spread
from graphrl.integrations.vmas import navigation
from graphrl.tasks.routing.env import Network
from graphrl.tasks.tsp.instances import checked


def test_the_searches_and_solvers_find_the_optima_of_small_instances():
    petersen = nx.petersen_graph()
    assert searches.annealing(petersen, 0.2) == solvers.highs(petersen, 60) == 4
    assert searches.tabu_search(petersen, 0.2) == 12
    assert solvers.cp_sat_independent_set(petersen, 60) == 4
    assert solvers.cp_sat_cut(petersen, 60) == solvers.cp_sat_cut(petersen, 60, warm=True) == 12
    # Machine 0 does the first job, and machine 1 the second: 2 + 3 against 4.
    jobs = [[{0: 2, 1: 9}, {0: 3}], [{0: 1, 1: 4}]]
    assert solvers.cp_sat_shop(jobs, 60) == solvers.cp_sat_shop(jobs, 60, warm=True) == 5
    assert solvers.pyvrp_tour(checked([[0, 0], [3, 4], [3, 0], [0, 4]]), 0.1) == 14


@pytest.mark.parametrize(
    ("routers", "births", "delays"),
    [
        (nx.path_graph(3), [0, 0], [2, 3]),  # the second waits for the only link
        (nx.path_graph(3), [0, 1], [2, 2]),
        (nx.cycle_graph(4), [0, 0, 0], [2, 2, 3]),  # two ways of two hops
        (nx.cycle_graph(5), [0, 0, 0, 0], [2, 3, 3, 4]),  # ways of two hops and of three
    ],
)
def test_the_planner_sends_packets_to_router_2_by_the_links_that_are_free(routers, births, delays):
    hops = nx.floyd_warshall_numpy(routers)
    packets = np.array([[born, 0, 2] for born in births])
    assert planned_delay(Network(hops == 1, hops, packets)) == np.mean(delays)


def test_the_assignment_rule_brings_an_agent_to_each_landmark_in_the_simulator():
    spread = simple_spread(3, landmarks=True)
    env = gr.vectorize(lambda: spread, num_envs=1)
    env.set_seed(0)
    env.rollout(25, Assignment())
    world = spread.inner_env().unwrapped.world
    agents, landmarks = (
        [own.state.p_pos for own in kind] for kind in (world.agents, world.landmarks)
    )
    assert cdist(landmarks, agents).min(1).max() < world.agents[0].size


def test_the_steering_rule_brings_each_agent_to_its_goal_in_the_simulator():
    env = navigation(4)
    env.set_seed(0)
    env.rollout(100, Steering())
    for agent in env.base_env.world.agents:
        assert (agent.state.pos - agent.goal.state.pos).norm() < agent.shape.radius


def test_a_table_has_the_mean_and_deviation_of_the_seeds_and_is_measured_once(tmp_path):
    seeds = []

    def learned(trial):
        seeds.append(trial.seed)
        trial.minutes["run"] = 3
        return {"policy": {"score": 2 * trial.seed}}

    experiment = Experiment(learned, lambda data: {"rule": {"score": 5}})
    for _ in range(2):
        table = run_experiment("name", experiment, tmp_path, tmp_path, 3)
    assert "| policy | 2.0 ± 2.0 |\n| rule | 5 |" in table
    assert seeds == [0, 1, 2]


def test_the_page_has_a_place_for_each_experiment():
    places = re.findall(r"^<!-- (\w+) -->$", PAGE.read_text("utf-8"), re.M)
    assert sorted(set(places) - {"end"}) == sorted(EXPERIMENTS)


def test_a_table_fills_its_own_empty_place_and_no_other(tmp_path, monkeypatch):
    page = tmp_path / "results.md"
    page.write_text("<!-- a -->\n<!-- end -->\ntext\n<!-- b -->\nold\n<!-- end -->\n")
    monkeypatch.setattr("benchmarks.results.__main__.PAGE", page)
    write_table("a", "new\n", FileLock(tmp_path / "lock"))
    assert (
        page.read_text() == "<!-- a -->\nnew\n<!-- end -->\ntext\n<!-- b -->\nold\n<!-- end -->\n"
    )
