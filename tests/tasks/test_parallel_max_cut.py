from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch

import graphrl as gr
from graphrl.envs.instances import give
from graphrl.tasks import ParallelMaxCut
from graphrl.tasks.max_cut.env import Reheated


def weighted(nodes, edges, seed=0):
    graph, rng = nx.gnm_random_graph(nodes, edges, seed=seed), np.random.default_rng(seed)
    nx.set_edge_attributes(
        graph, {edge: rng.choice([-1, 0.5, 1]) for edge in graph.edges}, "weight"
    )
    return graph


def cut_of(env, index, graph):
    side = [node for node, sign in zip(graph, env._cuts.side[index], strict=False) if sign > 0]
    return nx.cut_size(graph, side, weight="weight")


def test_it_passes_the_checker():
    gr.check_env(partial(ParallelMaxCut, (3, 9)), episodes=2)


def test_rewards_and_best_cuts_equal_networkx_while_other_episodes_restart():
    graphs, env = [weighted(12, 40), weighted(4, 5, 1)], ParallelMaxCut(3, num_envs=2)
    give(env, graphs.__getitem__)
    env.set_seed(0)
    state, policy = env.reset(), gr.RandomPolicy(env)
    cuts = [cut_of(env, 0, graphs[0])]
    unit = (2 * sum(w**2 for *_, w in graphs[0].edges(data="weight")) / 12) ** 0.5
    for number in range(23):
        step, state = env.step_and_maybe_reset(policy(state))
        cuts.append(cut_of(env, 0, graphs[0]))
        earned = (cuts[-1] - cuts[-2]) / unit / (1.1 - number / 24)
        assert step["next", "reward"][0].item() == pytest.approx(earned, abs=1e-4)
        assert step["next", "cut"][0] == max(cuts)
    assert len(set(cuts)) > 5


@pytest.mark.parametrize(("degree", "share"), [(2, 1 / 2), (25, 1 / 5)])
def test_a_denser_graph_shows_fewer_nodes_with_the_edges_between_them(degree, share):
    graph, env = nx.random_regular_graph(degree, 1000, seed=0), ParallelMaxCut()
    give(env, lambda place: graph)
    env.set_seed(0)
    shown = env.reset()["graph"]
    nodes = [list(graph)[place] for place in env._shown]
    assert len(nodes) == pytest.approx(1000 * share, rel=0.15)
    edges = {(nodes[u], nodes[v]) for u, v in shown["edge_index"].concat().T.tolist()}
    assert edges == set(graph.subgraph(nodes).to_directed().edges)


def test_a_partial_episode_goes_on_from_a_cut_in_the_graphs_labels():
    graph = nx.Graph([("a", "b", {"weight": 4}), ("b", "c", {"weight": -2}), ("c", "d")])
    env = ParallelMaxCut()
    give(env, lambda place: Reheated(graph, {"b"}, 0.5))
    assert env.reset()["cut"] == 2
    assert env.current_solution(0) == ["b"]
    assert env.rollout(99).shape == (1, 4)


def test_a_timed_search_cuts_every_edge_of_a_bipartite_graph():
    graph = nx.relabel_nodes(nx.complete_bipartite_graph(3, 4), str)
    found = gr.solve(ParallelMaxCut.baseline, ParallelMaxCut, graph, seconds=1)
    assert found.objective == found.baseline == 12


def test_ppo_learns_to_move_the_nodes_that_gain():
    env = partial(ParallelMaxCut, 12)
    ppo = gr.PPO(frames_per_batch=768, minibatch_size=128, epochs=2, lr=1e-2, gamma=0.5)
    options = {"encoder": {"hidden": 8, "depth": 0}, "normalize": False, "validations": 0}
    run = gr.train(env, ppo, frames=8 * 768, num_envs=32, **options)
    torch.manual_seed(0)
    learned, rule, random = (
        np.mean(gr.evaluate(policy, env, episodes=32).extras["cut"])
        for policy in (run.policy, ParallelMaxCut.baseline, gr.RandomPolicy(env()))
    )
    assert learned > (rule + random) / 2
