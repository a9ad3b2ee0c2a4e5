import pytest
import torch
from torchrl.data import Categorical
from torchrl.envs import TransformedEnv

import graphrl as gr
from tests.support import PLAIN, Scripted, cast, seen


def present(*names):
    return seen(dict.fromkeys(names, 0.0))


def names(env, td):
    return [[None if i == -1 else env.agent_name(i) for i in row] for row in td["agents", "id"]]


def test_an_agent_keeps_its_slot_and_a_newcomer_takes_the_lowest_free_one():
    env = cast(
        [present("b", "a"), present("c", "b"), present("a", "c", "b"), present("c")],
        [gr.Outcome({"a": 5}), gr.Outcome({"b": 1}), gr.Outcome(terminated=True)],
    )
    rollout = env.rollout(9)
    group, following = rollout["agents"], rollout["next", "agents"]
    assert names(env, rollout) == [["a", "b", None], ["c", "b", None], ["c", "b", "a"]]
    assert group["node"].tolist() == [[1, 0, -1], [0, 1, -1], [1, 2, 0]]
    assert group["is_init"][..., 0].tolist() == [[1, 1, 0], [1, 0, 0], [0, 0, 1]]
    assert following["reward"][..., 0].tolist() == [[5, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert following["terminated"][..., 0].tolist() == [[1, 0, 0], [0, 0, 0], [1, 1, 1]]
    assert not group["done"].any()
    assert rollout["next", "done"].flatten().tolist() == [False, False, True]
    assert [set(action) for action in env.taken] == [{"a", "b"}, {"b", "c"}, {"a", "b", "c"}]
    batch = gr.GraphBatcher(PLAIN)(rollout)
    assert batch.node_of("a", group="agents").tolist() == [1, -1, 4]
    assert batch.agents["agents"].node.tolist() == [1, 0, 2, 3, 5, 6, 4]


def test_a_truncated_agent_holds_its_slot_for_the_step():
    env = cast(
        [present("a"), present("a", "n"), present("n")],
        [gr.Outcome(truncated={"a"}), gr.Outcome(terminated=True)],
    )
    rollout = env.rollout(9)
    assert names(env, rollout["next"]) == [["a", "n", None], [None, "n", None]]
    assert rollout["next", "agents", "truncated"][0].flatten().tolist() == [True, False, False]
    assert [set(action) for action in env.taken] == [{"a"}, {"n"}]
    assert gr.GraphBatcher(PLAIN)(rollout["next"]).node_of("a").tolist() == [0, -1]


def test_a_team_reward_goes_to_each_present_agent_and_once_to_the_root():
    def make():
        return cast([present(1, 2)] * 2, [gr.Outcome(3.0, terminated=True)], reward="team")

    following = make().rollout(1)["next"]
    assert following["agents", "reward"].flatten().tolist() == [3, 3, 0]
    assert following["reward"].item() == 3
    assert gr.evaluate(gr.RandomPolicy(make()), make, episodes=2).returns == [3, 3]


def test_returns_restart_with_each_trajectory():
    def make():
        outcomes = [gr.Outcome({"a": 1}), gr.Outcome({"a": 2}), gr.Outcome({"b": 10}, True)]
        return cast([present("a"), present("a"), present("b"), present("b")], outcomes)

    rollout = TransformedEnv(make(), gr.AgentRewardSum()).rollout(9)
    assert rollout["next", "agents", "episode_reward"][:, 0, 0].tolist() == [1, 3, 10]
    result = gr.evaluate(gr.RandomPolicy(make()), make, episodes=1)
    assert (result.returns, result.agent_returns) == ([13], {"agents": [3, 10]})


def test_a_string_id_is_the_same_number_everywhere():
    assert cast([present("bus_7")] * 2).reset()["agents", "id"][0] == -1155422425080908731


def test_select_edge_offers_an_agent_only_its_own_edges():
    state = seen({"a": 0, "b": 0}, [("b", "a"), ("a", "a"), ("b", "b"), ("a", "b")])
    env = cast([state] * 31, action=gr.SelectEdge())
    env.rollout(30)
    assert {(a["a"], a["b"]) for a in env.taken} == {(1, 0), (1, 2), (3, 0), (3, 2)}
    with pytest.raises(ValueError, match=r"Agent 'a' .* leaves node 1"):
        env.step(env.reset().set(("agents", "action"), torch.zeros(3, dtype=torch.int64)))


def test_a_fault_in_a_vector_names_the_env_and_the_agent_and_counts_nodes_in_that_env():
    state = seen({"a": 0, "b": 0}, [("b", "a"), ("a", "b")])
    env = gr.vectorize(lambda: cast([state] * 3, action=gr.SelectEdge()), 3)
    step = env.rand_action(env.reset())
    step["agents", "action"][2, 1] = 1
    message = r"Agent 'b' .* leaves node 0, and the agent is at 1\.\nIn env 2, at step 0"
    with pytest.raises(ValueError, match=message):
        env.step(step)
    assert [inner.taken for inner in env.envs] == [[], [], []]


GRAPH = {"x": [0, 0], "edge_index": [[0], [1]]}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: cast([gr.Observation(GRAPH, {"a": 2})]), "Agent 'a' .* node 2"),
        (lambda: cast([present(*"abcd")]), "Agent 'd' .* capacity is 3"),
        (
            lambda: cast([gr.Observation(GRAPH, {"a": 1})], action=gr.SelectEdge()),
            "'a' .* no legal",
        ),
        (lambda: cast([seen({"a": 0}, action_mask={"a": [0, 0]})]), "Agent 'a' .* no legal"),
        (lambda: cast([present("a")] * 2, [gr.Outcome({"z": 1})]), "Agent 'z' .* did not act"),
        (
            lambda: cast([present("a"), present()], [gr.Outcome(truncated={"a"})]),
            "'a' .* truncated",
        ),
        (lambda: cast([present("a")], observation=2), "'a' .* missing from Observation.features"),
        (lambda: cast([present(-3)]), "non-negative int, got -3"),
        (lambda: cast([present("a")] * 2, [gr.Outcome(1.0)]), "reward='team'"),
    ],
)
def test_a_fault_names_the_agent(env, message):
    with pytest.raises(ValueError, match=message):
        env().rollout(1)


def test_groups_nest_everything_by_name():
    groups = {
        "cars": gr.Agents(Categorical(2), 2),
        "lights": gr.Agents(Categorical(3), 1, reward="team"),
    }
    state = gr.Observation(
        GRAPH,
        {"cars": {7: 1}, "lights": {7: 0}},
        action_mask={"lights": {7: [0, 0, 1]}, "cars": {7: [1, 0]}},
    )
    outcome = gr.Outcome({"cars": {7: 1.0}, "lights": 2.0}, terminated={"cars": {7}})
    env = Scripted([state] * 2, [outcome], agents=groups)
    following = env.rollout(1)["next"]
    assert env.taken == [{"cars": {7: 0}, "lights": {7: 2}}]
    assert following["cars", "reward"].flatten().tolist() == [1, 0]
    assert following["cars", "terminated"].flatten().tolist() == [True, False]
    assert (following["lights", "reward"].item(), following["lights", "done"].item()) == (2, False)


@pytest.mark.parametrize("name", ["agents", "features"])
def test_a_single_agents_env_refuses_what_only_groups_observe(name):
    env = Scripted([gr.Observation(GRAPH, **{name: {"a": 0}})], action=Categorical(2))
    with pytest.raises(ValueError, match=f"Observation.{name} is for envs with agents="):
        env.reset()
