"""Logged transitions become the steps that the env would have made, and train a policy."""

import copy
from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torchrl.data import Bounded, Categorical

import graphrl as gr
from tests.formats.envs import Duel, EveryPart, Fleet
from tests.puzzles import Mixed, Paint, Pair, PickNode, Toll, Turns
from tests.support import FLAG, PLAIN, Churn, Drift, Scripted, as_lists

GRAPH = {"x": [1.0, 2.0], "edge_index": [[0], [1]]}
GOOD = (GRAPH, 1, 0.5, GRAPH, False)


def logged(make, length=30):
    """A rollout, and what the env's own methods saw and returned during it."""
    env, log, shown = make(), [], []
    observe, act = env.observe, env.act

    def noting_observe():
        shown.append(copy.deepcopy(observe()))
        return shown[-1]

    def noting_act(action):
        log.append((len(shown) - 1, copy.deepcopy(action), copy.deepcopy(outcome := act(action))))
        return outcome

    env.observe, env.act, env._declared.max_steps = noting_observe, noting_act, None
    env.set_seed(0)
    steps = env.rollout(length, gr.RandomPolicy(env), break_when_any_done=False)
    transitions = [
        (shown[at], action, outcome.reward, shown[at + 1], outcome.terminated, outcome.truncated)
        for at, action, outcome in log
    ]
    declared, arguments = env._declared, {}
    if declared.agents:
        arguments["agents"] = declared.agents if declared.nested else declared.agents["agents"]
    else:
        arguments["action"] = env.full_action_spec["action"]
    extras = {name: form.row if form else str for name, form in declared.extras.items()}
    return (
        env,
        steps,
        partial(
            gr.from_transitions, transitions, declared.env_schema.spec, extras=extras, **arguments
        ),
    )


@pytest.mark.parametrize(
    "make", [Drift, Churn, Fleet, Duel, EveryPart, Mixed, Paint, Toll, Pair, Turns]
)
def test_a_log_gives_the_steps_of_its_env(make, monkeypatch):
    monkeypatch.setattr("graphrl.envs.offline._READ_AT_ONCE", 7)
    env, expected, convert = logged(make)
    found = convert()
    expected = gr.GraphBatcher(env.observation_spec).pack(expected)
    actions = env.action_keys
    assert as_lists(found.exclude("schema", *actions)) == as_lists(expected.exclude(*actions))
    # Those who wait, and parts after a pass, may hold anything.
    for group in env._declared.env_schema.groups:
        actor = gr.GraphActor(env, group=group.name)
        log_probs = (actor.get_dist(s).log_prob(s[group.key("action")]) for s in (found, expected))
        torch.testing.assert_close(*log_probs)


def test_graphs_may_be_pyg_data_or_networkx_with_actions_by_label():
    town = nx.Graph([("inn", "mill"), ("mill", "well")])
    nx.set_node_attributes(town, {"inn": 1, "mill": 2, "well": 3}, "x")
    data = Data(x=torch.ones(2, 1), edge_index=torch.tensor([[0], [1]]), y=torch.ones(1), name="a")
    action = {"at": gr.SelectNode(), "road": gr.SelectEdge(), "toll": gr.PerNode(Categorical(3))}
    by_label = {"at": "well", "road": ("mill", "inn"), "toll": {"well": 2, "inn": 0, "mill": 1}}
    by_row = {"at": 1, "road": 0, "toll": [2, 2]}
    log = [(town, by_label, 1, data, False), (data, by_row, 0, None, True)]
    steps = gr.from_transitions(iter(log), PLAIN, action=action)
    assert steps["action", "at"].tolist() == [2, 1]
    assert steps["action", "road"].tolist() == [2, 0]
    assert steps["action", "toll"].concat().tolist() == [0, 1, 2, 2, 2]
    assert [float(item.returns) for item in gr.RolloutDataset(steps)] == [1, 0]


@pytest.mark.parametrize(
    ("transition", "fault"),
    [
        ((GRAPH, 2, 0, GRAPH, False), "chose node 2 .* has 2 nodes"),
        ((GRAPH, None, 0, GRAPH, False), "optional=True"),
        ((GRAPH, 0.5, 0, GRAPH, False), "expected int64"),
        ((GRAPH, "inn", 0, GRAPH, False), "expected numbers"),
        ((GRAPH, 0, np.nan, GRAPH, False), "finite"),
        ((GRAPH, 0, 0, GRAPH, "no"), "must be a bool"),
        ((GRAPH, 0, 0, None, False), "only for a step that terminates"),
        ((GRAPH, 0, 0, GRAPH | {"x": [1, np.inf]}, False), "in its next graph"),
        ((GRAPH | {"edge_index": [[0], [2]]}, 0, 0, GRAPH, False), "edge_index"),
        ((GRAPH, np.iinfo(np.int64).min, 0, GRAPH, False), "no row of the graph"),
        ((GRAPH, 0, None, GRAPH, False), "reward is None"),
        ((GRAPH, 0, 0, GRAPH), r"expected \(graph, action"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*counts as truncated")
def test_a_fault_names_its_transition(transition, fault, monkeypatch):
    monkeypatch.setattr("graphrl.envs.offline._READ_AT_ONCE", 2)
    with pytest.raises(ValueError, match=f"^Transition 3: .*{fault}"):
        gr.from_transitions([GOOD] * 3 + [transition, GOOD], PLAIN, action=gr.SelectNode())


def test_an_episode_goes_on_through_rounding_and_other_spellings():
    rounded = {"x": np.array([1.000001, 2]), "edge_index": ((0,), (1,))}
    both, again = gr.Observation(GRAPH, {"a": 0, "b": 1}), gr.Observation(rounded, {"b": 1, "a": 0})
    alone = gr.Observation(GRAPH, {"b": 1})
    log = [
        (both, {"a": 0, "b": 0}, {"b": 1}, both, False),
        (again, {"a": 0, "b": 0}, {"b": 10}, both, {"a"}),
        (alone, {"b": 0}, {"b": 100}, None, True),
    ]
    steps = gr.from_transitions(log, PLAIN, agents=gr.Agents(Categorical(2), 2))
    assert gr.RolloutDataset(steps)[0].agents_returns.tolist() == [0, 111]


def test_a_gap_truncates_the_episode_and_its_agents():
    alone, joined = gr.Observation(GRAPH, {5: 0}), gr.Observation(GRAPH, {5: 0, 2: 1})
    log = [(alone, {5: 0}, {5: 1}, alone, False), (joined, {5: 0, 2: 0}, {2: 100}, None, True)]
    with pytest.warns(UserWarning, match="such as number 1"):
        steps = gr.from_transitions(log, PLAIN, agents=gr.Agents(Categorical(2), 2))
    assert steps["next", "truncated"].flatten().tolist() == [True, False]
    assert steps["next", "agents", "truncated"][0].flatten().tolist() == [True, False]


def test_masks_bounds_and_agents_are_checked():
    spec, free = gr.GraphSpec(nodes={"free": FLAG}), {"free": [1, 0], "edge_index": []}
    with pytest.raises(ValueError, match=r"Transition 0: .*'free' is false"):
        gr.from_transitions([(free, 1, 0, None, True)], spec, action=gr.SelectNode(mask="free"))
    with pytest.raises(ValueError, match=r"Transition 0: .*expected values from"):
        gr.from_transitions([(GRAPH, 2, 0, None, True)], PLAIN, action=Bounded(0, 1, (1,)))
    both, agents = gr.Observation(GRAPH, {"a": 0, "b": 1}), gr.Agents(Categorical(2), 2)
    with pytest.raises(ValueError, match=r"Transition 0: .*has actions for \['a'\]"):
        gr.from_transitions([(both, {"a": 0}, {}, None, True)], PLAIN, agents=agents)
    with pytest.raises(ValueError, match="no transitions"):
        gr.from_transitions([], PLAIN, agents=agents)


def largest_nodes(count, seed=0):
    rng, log = np.random.default_rng(seed), []
    for _ in range(count):
        x = rng.normal(size=rng.integers(2, 7))
        log.append(({"x": x, "edge_index": []}, x.argmax(), 1, None, True))
    return gr.from_transitions(log, PLAIN, action=gr.SelectNode())


SMALL = {"encoder": {"hidden": 16, "depth": 1}}


def test_a_log_trains_a_controller_without_an_env_and_the_run_resumes(tmp_path):
    steps, imitation = largest_nodes(200), gr.Imitation(frames_per_batch=512, lr=0.01)
    gr.train(steps[:150], imitation, frames=2048, out=tmp_path, **SMALL)
    control = gr.Controller(gr.load_run(tmp_path).policy)
    assert control({"x": [-1, 0, 1.5, 0.5], "edge_index": []}) == 2
    assert gr.train(steps[:150], frames=2560, out=tmp_path, resume=True).frames == 2560
    with pytest.raises(ValueError, match="rollout"):
        gr.train(steps[50:], frames=4096, out=tmp_path, resume=True)


def test_a_saved_log_trains_and_is_validated_on_an_env(tmp_path):
    gr.save_rollout(tmp_path / "log", largest_nodes(100))
    action = gr.SelectNode()
    shown = [gr.Observation({"x": [0, 2, 1], "edge_index": []})] * 2

    class Largest(Scripted):
        def act(self, node):
            return gr.Outcome(node == 1, terminated=True)

    rollout, imitation = gr.load_rollout(tmp_path / "log"), gr.Imitation(lr=0.01)
    run = gr.train(
        rollout,
        imitation,
        frames=2048,
        validation=partial(Largest, shown, action=action),
        validations=1,
        **SMALL,
    )
    assert run.metrics["validation/return"][-1][1] == 1


def test_a_log_of_agents_trains_with_memory():
    _, _, convert = logged(Churn)
    run = gr.train(convert(), gr.Imitation(frames_per_batch=30, memory=True), frames=1, **SMALL)
    assert gr.Controller(run.policy)(gr.Observation(GRAPH, {"a": 0})).keys() == {"a"}


def test_what_needs_an_env_is_refused():
    steps = largest_nodes(4)
    with pytest.raises(ValueError, match=r"takes gr.Imitation"):
        gr.train(steps, gr.PPO())
    with pytest.raises(ValueError, match="validation="):
        gr.train(steps, validations=2)
    with pytest.raises(ValueError, match=r"gr.Rollout.of\(steps, env\)"):
        gr.train(PickNode().rollout(1))
