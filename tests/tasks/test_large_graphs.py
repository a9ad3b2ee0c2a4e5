"""The forms of vertex cover and max cut that are made for large graphs."""

from functools import partial

import networkx as nx
import pytest
import torch

import graphrl as gr
from graphrl.envs.instances import give
from graphrl.tasks import MaxCut, VertexCover, cover_expert
from graphrl.tasks.vertex_cover import reference

Scored = partial(VertexCover, scored=True)


@pytest.mark.parametrize(
    "env",
    [
        partial(Scored, (2, 20), "all"),
        partial(MaxCut, 6, static=True),
    ],
)
def test_they_pass_the_checker(env):
    gr.check_env(env, episodes=2)


def started_on(env, graph):
    give(env, lambda place: graph)
    env.set_seed(0)
    return env.reset()


def test_the_best_hundredth_stays_out_unless_a_neighbour_beats_it():
    env = Scored()
    state, scores = started_on(env, nx.cycle_graph(300)), torch.zeros(300, 1)
    scores[[10, 11, 50, 90], 0] = torch.tensor([4.0, 3, 2, 1])
    step = env.step(state.set("action", gr.Ragged.from_list([scores])))
    assert env.current_solution(0) == [9, 11, 49, 51]
    assert step["next", "reward"] == 2


def test_a_large_cover_takes_few_steps_and_returns_the_nodes_left_out():
    graph = nx.random_regular_graph(5, 4000, seed=0)
    found = gr.solve(Scored().baseline, Scored, graph)
    assert len(found.actions) < 250
    assert found.episode_return == 4000 - found.objective


def test_the_min_degree_rule():
    graph = nx.Graph([(0, 1), (1, 2), (2, 3), (3, 4), (4, 2), (5, 5), (5, 6)])
    assert reference.lowest_degree(graph) == [5, 1, 3, 4]
    graph = nx.gnm_random_graph(60, 150, seed=0)
    found = gr.solve(Scored().baseline, Scored, graph)
    assert found.solution == sorted(reference.lowest_degree(graph))


def test_the_expert_scores_how_often_a_minimum_cover_leaves_a_node_out():
    # The largest independent sets of this graph are {0, 1, 3} and {0, 1, 4}.
    graph = nx.Graph()
    graph.add_nodes_from(range(5))
    graph.add_edges_from([(0, 2), (1, 2), (2, 3), (3, 4)])
    torch.manual_seed(0)
    scores = cover_expert(started_on(Scored(), graph))["action"].concat()[:, 0]
    assert scores.tolist() == pytest.approx([1, 1, 0, 0.5, 0.5], abs=0.1)


def test_a_subclass_keeps_its_baseline_in_both_forms():
    class Mine(VertexCover):
        baseline = staticmethod(cover_expert)

    assert Mine(scored=True).baseline is Mine.baseline is cover_expert
    assert VertexCover().baseline is VertexCover.baseline is reference.greedy_step


def test_a_static_cut_shows_the_same_nodes_and_earns_the_same():
    rollouts = []
    for env in (MaxCut(20), MaxCut(20, static=True)):
        env.set_seed(0)
        torch.manual_seed(0)
        rollouts.append(env.rollout(40))
    old, static = rollouts
    torch.testing.assert_close(old["graph", "x"].concat(), static["graph", "x"].concat())
    torch.testing.assert_close(old["next", "reward"], static["next", "reward"])


def test_a_static_cut_is_encoded_once_for_all_steps_and_samples(monkeypatch):
    env, passes = partial(MaxCut, static=True), []
    encoder = gr.GraphEncoder(env().observation_spec["graph"], static=["weight"])
    policy, encode = gr.GraphActor(env(), encoder=encoder), gr.GraphEncoder._pass_messages
    monkeypatch.setattr(
        gr.GraphEncoder,
        "_pass_messages",
        lambda *given: passes.append(given[1].count) or encode(*given),
    )
    gr.solve(policy, env, nx.petersen_graph(), samples=4)
    assert passes == [1]
