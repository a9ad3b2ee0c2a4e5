import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch_geometric.data import Batch, Data
from torchrl.data import Bounded, Categorical
from torchrl.envs import SerialEnv

import graphrl as gr
from tests.support import FLAG, PLAIN, Churn, Drift, Scripted, as_lists

MASKED = gr.GraphSpec(nodes={"x": 1, "ok": FLAG})


def masked(*flags):
    return gr.Observation({"x": np.zeros(len(flags)), "ok": flags, "edge_index": []})


def test_the_graph_is_copied_whatever_its_form():
    x = torch.zeros(2, 1)

    class InPlace(Scripted):
        def act(self, action):
            x.add_(1)
            return super().act(action)

    forms = [Data(x=x, edge_index=torch.tensor([[0], [1]])), {"x": x.numpy(), "edge_index": []}]
    rollout = InPlace([gr.Observation(form) for form in forms * 2], action=Categorical(2)).rollout(
        3
    )
    assert [step["graph", "x"][0].item() for step in rollout] == [0, 1, 2]


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_a_vector_env_equals_its_envs_run_alone(seed):
    """So a partial reset touches only its env, and a last step keeps its true final graph."""

    def policy(tensordict):
        return tensordict.set("action", torch.zeros(tensordict.shape, dtype=torch.int64))

    vector, alone = gr.vectorize(Drift, 2), [Drift(), Drift()]
    for number in range(2):
        vector.envs[number].set_seed(seed + number)
        alone[number].set_seed(seed + number)
    rollouts = [env.rollout(9, policy, break_when_any_done=False) for env in (vector, *alone)]
    assert as_lists(rollouts[0]) == [as_lists(rollout) for rollout in rollouts[1:]]


def test_max_steps_truncates():
    env = Scripted([masked(True)] * 9, spec=MASKED, action=Categorical(2), max_steps=3)
    last = env.rollout(9)["next"]
    assert last["truncated"].flatten().tolist() == [False, False, True]
    assert not last["terminated"].any()


@pytest.mark.parametrize(
    "wrap",
    [lambda make: make(), lambda make: gr.vectorize(make, 2), lambda make: SerialEnv(1, make)],
)
def test_random_actions_are_legal_and_cover_the_options(wrap):
    def make():
        return Scripted([masked(1, 0, 1)] * 31, spec=MASKED, action=gr.SelectNode(mask="ok"))

    assert set(wrap(make).rollout(30)["action"].flatten().tolist()) == {0, 2}


@pytest.mark.parametrize(
    ("action", "value", "message"),
    [
        (gr.SelectNode(mask="ok"), 1, "node 1 .* 'ok' is false"),
        (gr.SelectNode(), 3, "has 3 nodes"),
        (gr.SelectNode(), -1, "node -1"),
        (gr.SelectNode(), 0.5, "dtype"),
        (Categorical(2), 2, "from 0 to 1, got 2"),
        (Bounded(-1, 1, (1,)), [torch.nan], "finite"),
        (Bounded(-1, 1, (1,)), [0.0, 0.0], "shape"),
    ],
)
def test_an_illegal_action_is_refused(action, value, message):
    env = Scripted([masked(1, 0, 1)] * 2, spec=MASKED, action=action)
    with pytest.raises(ValueError, match=message):
        env.step(env.reset().set("action", torch.tensor(value)))


def test_no_legal_option_is_an_error_except_in_a_final_state():
    action = gr.SelectNode(mask="ok")
    assert len(Scripted([masked(1), masked(0)], spec=MASKED, action=action).rollout(5)) == 1
    with pytest.raises(ValueError, match="no legal option"):
        Scripted([masked(1), masked(0), masked(1)], spec=MASKED, action=action).rollout(5)


class Unseeded(Drift):
    def draw(self):
        super().draw()
        self.graph["x"] = np.random.rand(self.nodes, 2)


class Endless(Scripted):
    def act(self, action):
        return gr.Outcome()


ONE = gr.Observation({"x": [1], "edge_index": []})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Scripted([masked(1)], action=Categorical(2)), "on reset.*'ok' is not in the spec"),
        (lambda: Scripted([gr.Observation({"x": [1]})], action=Categorical(2)), r"Pass \[\]"),
        (
            lambda: Scripted([ONE] * 2, [gr.Outcome(np.nan)], action=Categorical(2)),
            "step 1.*finite",
        ),
        (lambda: Endless([ONE], action=Categorical(2)), "did not end.*max_steps="),
        (Unseeded, "same seed.*self.rng"),
        (lambda: Scripted([ONE], action=gr.SelectNode(mask="free")), "mask='free' must name"),
        (lambda: Scripted([ONE], spec=PLAIN), "action=.*or agents="),
    ],
)
def test_check_env_says_what_to_fix(env, message):
    with pytest.raises(ValueError, match=message):
        gr.check_env(env, max_steps=20)


@pytest.mark.parametrize("env", [Drift, Churn])
def test_check_env_passes_a_sound_env(env):
    assert gr.check_env(env) is None


def test_vectorize_refuses_an_instance():
    with pytest.raises(TypeError, match="env class or a function"):
        gr.vectorize(Drift(), 2)


def test_vectorize_honours_an_override_of_step():
    class Doubled(Scripted):
        def _step(self, tensordict):
            out = super()._step(tensordict)
            return out.set("reward", 2 * out["reward"])

    observations = [gr.Observation({"x": [1], "edge_index": []})] * 2
    env = gr.vectorize(lambda: Doubled(observations, [gr.Outcome(3)], action=gr.SelectNode()), 2)
    assert env.rollout(1)["next", "reward"].flatten().tolist() == [6, 6]


@pytest.mark.parametrize("kind", [list, tuple])
def test_act_gets_the_sequence_that_was_declared_and_integers_within_their_bounds(kind):
    observations = [gr.Observation({"x": [1], "edge_index": []})] * 41
    action = kind([Bounded(0, 1, (5, 1)), Bounded(-2, 0, (1, 1), dtype=torch.int32)])
    env = Scripted(observations, action=action)
    env.rollout(40, gr.GraphActor(env))
    assert {(type(own), own[0].shape, own[1].shape) for own in env.taken} == {
        (kind, (5, 1), (1, 1))
    }
    assert {own[1].item() for own in env.taken} == {-2, -1, 0}


def test_a_pyg_batch_is_not_taken_for_one_graph():
    graph = Data(x=torch.ones(2, 1), edge_index=torch.tensor([[0], [1]]))
    batch = Batch.from_data_list([graph] * 3)
    env = Scripted([gr.Observation(batch)], action=gr.SelectNode())
    fields = TensorDict({name: batch[name] for name in ("x", "edge_index", "batch", "ptr")})
    actor = gr.GraphActor(env)
    for step in (TensorDict(graph=fields), TensorDict().set_non_tensor("graph", batch)):
        with pytest.raises(ValueError, match="a PyG batch of 3"):
            actor(step)
    with pytest.raises(ValueError, match="a PyG batch of 3"):
        env.reset()
