"""Fields that a critic reads and an actor does not."""

import numpy as np
import pytest
import torch
from torchrl.data import Bounded

import graphrl as gr
from tests import puzzles
from tests.support import FLAG, Scripted, learner_of, randomize

SPEC = gr.GraphSpec({"x": 1, "secret": 1, "ok": FLAG}, {"w": 1}, {"state": 2})
HIDDEN = ["secret", "w", "state", "observation.hand"]
TINY = {"num_envs": 2, "encoder": {"hidden": 4, "depth": 1}, "validations": 0}
REPLAY = {"frames_per_batch": 8, "warmup_frames": 0, "updates": 1}


def observation(changed=None, without=()):
    values = {name: 3.0 if name == changed else 1.0 for name in [*HIDDEN, "x"]}
    graph = {name: [values[name], 0] for name in ("x", "secret", "w", "state")}
    graph |= {"ok": [True, True], "edge_index": [[0, 1], [1, 0]]}
    features = {"size": 1, "hand": values["observation.hand"]}
    graph = {name: own for name, own in graph.items() if name not in without}
    features = {name: own for name, own in features.items() if f"observation.{name}" not in without}
    return gr.Observation(graph, {"a": 1}, features={"a": features})


def table(changed=None, action=None):
    action = Bounded(-1, 1, (1,)) if action is None else action
    agents = gr.Agents(action, 1, observation={"size": 1, "hand": 1})
    outcomes = [gr.Outcome({"a": 1}, terminated=True)]
    return Scripted([observation(changed)] * 2, outcomes, spec=SPEC, agents=agents)


@pytest.mark.parametrize("changed", [*HIDDEN, "x"])
@pytest.mark.parametrize("algorithm", [gr.PPO, gr.SAC])
def test_a_hidden_field_changes_the_value_and_never_the_action(algorithm, changed):
    learner = randomize(learner_of(algorithm(critic_only=HIDDEN), table()))
    actions, values = [], []
    for env in (table(), table(changed)):
        torch.manual_seed(0)
        step = learner.explorer(env.reset())
        actions.append(step["agents", "action"])
        if algorithm is gr.PPO:
            values.append(step["agents", "state_value"])
        else:
            critic = learner.critics[0][0]
            values.append(critic.values(critic.embed(gr.FlatSteps(step)), [torch.zeros(1, 1)]))
    assert torch.equal(*actions) == (changed != "x")
    assert not torch.equal(*values)


@pytest.mark.parametrize(
    "algorithm",
    [gr.PPO(frames_per_batch=8, critic_only=HIDDEN), gr.SAC(**REPLAY, critic_only=HIDDEN)],
)
def test_a_controller_does_without_them_after_resuming_and_saving(algorithm, tmp_path):
    for frames in (8, 16):
        run = gr.train(table, algorithm, frames=frames, out=tmp_path / "a", resume=True, **TINY)
    gr.save_run(tmp_path / "b", run.policy, table)
    gr.train(table, algorithm, frames=8, init=tmp_path / "b", **TINY)
    expected = gr.Controller(run.policy, table())(observation())["a"]
    for name in "ab":
        control = gr.Controller(gr.load_run(tmp_path / name).policy)
        for seen in (observation(), observation(without=HIDDEN)):
            assert control(seen)["a"] == pytest.approx(expected)
        with pytest.raises((ValueError, KeyError), match="'x' is missing"):
            control(observation(without=["x"]))


def test_a_critic_that_knows_the_luck_lets_the_actor_learn():
    algorithm = gr.PPO(frames_per_batch=128, lr=0.01, critic_only=["luck"])
    run = gr.train(puzzles.Windfall, algorithm, frames=2000, **TINY | {"num_envs": 32})
    returns = gr.evaluate(run.policy, puzzles.Windfall, episodes=64).returns
    assert np.mean([(own + 30) % 60 == 1 for own in returns]) > 0.95


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["stat"], "Did you mean 'state'"),
        (["edge_index"], "Unknown field in critic_only"),
        ("state", "list of names"),
        (["ok"], "needs as the mask"),
        (["x", "secret", "ok"], "every field"),
    ],
)
def test_what_an_actor_cannot_do_without_is_refused(names, message):
    with pytest.raises(ValueError, match=message):
        learner_of(gr.PPO(critic_only=names), table(action=gr.SelectNode(mask="ok")))
