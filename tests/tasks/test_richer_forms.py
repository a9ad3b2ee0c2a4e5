"""The options that the shipped configs select, on values worked out on paper."""

from functools import partial

import networkx as nx
import numpy as np
import pytest

import graphrl as gr
from graphrl.integrations.mpe import simple_spread
from graphrl.integrations.traffic import Traffic
from graphrl.tasks import Routing, Swarm, VertexCover
from graphrl.tasks.routing.env import Network
from graphrl.tasks.vertex_cover.env import generate
from graphrl.tasks.vertex_cover.reference import greedy, lowest_degree

HOP = ("packet", "hop", "router")


def test_link_state_counts_elders_and_charges_for_recent_use(monkeypatch):
    hops = nx.floyd_warshall_numpy(nx.cycle_graph(5)).astype(int)
    packets = np.array([[0, 1, 2]] * 2 + [[1, 0, 2]] * 2)  # tick, source, destination
    network = Network(hops == 1, hops, packets)
    monkeypatch.setattr("graphrl.tasks.routing.env.generate", lambda *_: network)
    env = Routing(link_state=True)
    env.reset()
    env.act({0: 1, 1: 3})  # both ask for the link from 1 to 2, and the elder gets it
    hop = env.observe().graph[HOP]
    assert hop["edge_index"].tolist() == [[0, 0, 1, 1, 2, 2], [0, 2, 1, 4, 1, 4]]
    # Packet 2, at router 0: progress, elders, demand, the demand onward, the ways onward.
    np.testing.assert_allclose(hop["edge_attr"][2], [1, *np.log1p([0, 2, 1, 1])])
    # That link's use is 0.3 * 2, so it costs 1.3. From 4 and from 0, the way costs 2 and 2.3.
    expected = [[2.3, 0, 0], [0, 0, 0.6], [0, 0, 0], [0.7, 0, 0], [0, 1, 0], [0.7, 0, 0]]
    np.testing.assert_allclose(hop["link_state"], expected)


def test_the_links_onward_lead_towards_the_destination_on_a_one_way_ring(monkeypatch):
    hops = nx.floyd_warshall_numpy(nx.cycle_graph(6, nx.DiGraph)).astype(int)
    packets = np.array([[0, 0, 3], [0, 1, 3]])  # tick, source, destination
    network = Network(hops == 1, hops, packets)
    monkeypatch.setattr("graphrl.tasks.routing.env.generate", lambda *_: network)
    env = Routing()
    env.reset()
    # Each has one link onward, and the second packet wants that of the first.
    np.testing.assert_allclose(
        env.observe().graph[HOP]["edge_attr"][:, 3:], np.log1p([[1, 1], [0, 1]])
    )


@pytest.mark.parametrize(
    ("links", "toll", "costs"),
    [
        (1, False, [1, 1, 1, 1]),
        (1, True, [3, 1, 1, 1]),
        (2, True, [1.5, 1.5, 1, 1]),
        (4, True, [1, 1, 1, 1]),
    ],
)
def test_a_toll_charges_those_who_move_for_those_who_wait(monkeypatch, links, toll, costs):
    graph = nx.MultiGraph([(0, 1)] * links + [(1, 2)])
    hops = nx.floyd_warshall_numpy(graph).astype(int)
    packets = np.array([[0, 0, 1]] * 3 + [[0, 2, 1]])  # tick, source, destination
    network = Network(hops == 1, hops, packets)
    monkeypatch.setattr("graphrl.tasks.routing.env.with_traffic", lambda *_: network)
    env = Routing(toll=toll)
    env.new_episode(graph)
    only_links = env.observe().agents  # a packet's row is also that of its one link
    assert [-reward for reward in env.act(only_links).reward.values()] == costs
    assert env.observe().extras["delay"] == 1


def test_an_egocentric_robot_sees_and_moves_in_its_own_frame(monkeypatch):
    starts = np.array([[0.0, 0], [0.6, 0], [9, 9], [7, 7]])
    goals = np.array([[0.0, 5], [-5, 0], [1, 9], [8, 9]])  # robot 0 goes north, and 1 west
    monkeypatch.setattr("graphrl.tasks.swarm.env.generate", lambda *_: (starts.copy(), goals))
    env = Swarm(2, egocentric=True)
    env.reset()
    graph = env.observe().graph
    assert graph["edge_index"].tolist() == [[1, 0], [0, 1]]
    np.testing.assert_allclose(graph["x"], [[1, 0, 0, 0]] * 2, atol=1e-9)
    np.testing.assert_allclose(graph["edge_attr"][:, :2], [[0, -1.2], [1.2, 0]], atol=1e-9)
    np.testing.assert_allclose(graph["heading"], [[0, 1], [0, -1]], atol=1e-9)
    env.act({0: np.array([1.0, 0]), 1: np.array([0, 1.0])})  # ahead, and to its left
    np.testing.assert_allclose(env.node_positions(), [[0, 0.12], [0.6, -0.12]], atol=1e-9)


def test_the_swarms_baseline_plays_the_same_in_both_frames():
    plain, turned = (
        gr.evaluate(Swarm.baseline, partial(Swarm, 4, egocentric=own), episodes=2)
        for own in (False, True)
    )
    assert plain.returns == pytest.approx(turned.returns, abs=1e-3)


@pytest.mark.parametrize("agents", [1, 2, 6])
def test_the_landmark_nodes_are_those_of_the_simulator_that_some_agent_sees(agents):
    env = simple_spread(agents, landmarks=True)
    env.set_seed(0)
    graph = env.rollout(2)[-1]["next", "graph"]
    world = env.inner_env().unwrapped.world
    places, marks = (
        np.array([own.state.p_pos for own in kind]) for kind in (world.agents, world.landmarks)
    )
    nearest = np.linalg.norm(marks - places[:, None], axis=2).argsort(1)[:, :3]
    for _ in range(100):  # the agents coast until they stop
        for own in world.agents:
            own.collide, own.action.u = False, np.zeros(2)
        world.step()
    places = np.array([own.state.p_pos for own in world.agents])
    distance = np.linalg.norm(marks - places[:, None], axis=2)
    gaps = graph["landmark", "gap"][:, 0]
    np.testing.assert_allclose(sorted(gaps), sorted(distance.min(0)[np.unique(nearest)]), atol=1e-5)
    offsets = graph["agents__sees__landmark", "offset"][:, :2]
    np.testing.assert_allclose(
        offsets, (marks[nearest] - places[:, None]).reshape(-1, 2), atol=1e-5
    )


def test_each_episode_draws_one_of_several_scenarios():
    env = Traffic(["cologne1", "cologne3"], seconds=10)
    env.set_seed(0)
    lights = {int(env.rollout(3, Traffic.baseline)["agents", "mask"][0].sum()) for _ in range(6)}
    env.close()
    assert lights == {1, 3}
    with pytest.raises(ValueError, match="at least one scenario"):
        Traffic([])


def test_only_the_wide_family_has_dense_graphs():
    rng = np.random.default_rng(0)
    most = {
        own: max(generate(rng, 200, own).shape[1] for _ in range(20)) for own in ("all", "wide")
    }
    assert most["all"] <= 6 * 200 < 0.08 * 19_900 <= most["wide"]


def test_the_cover_baseline_is_the_better_of_its_two_rules():
    graph = nx.random_regular_graph(5, 200, seed=0)
    found = gr.solve(VertexCover.baseline, VertexCover, graph)  # which plays the max-degree rule
    assert found.baseline < found.objective
    graphs = (nx.gnp_random_graph(30, 0.3, seed) for seed in range(99))
    graph = next(own for own in graphs if len(greedy(own)) < len(lowest_degree(own)))
    assert VertexCover().baseline_solution(graph, None, 0) == greedy(graph)
