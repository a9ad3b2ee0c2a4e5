"""Gymnasium envs that were written without graphrl in mind."""

import runpy
import warnings
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.data import Categorical

import graphrl as gr
from tests import puzzles
from tests.integrations.scripted import GRAPH, Still, Team, on_path, path_of, select_node
from tests.support import PLAIN


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1", "Pendulum-v1"])
def test_one_node_holds_an_observation_that_is_no_graph(name):
    env, bare = gr.from_gymnasium(gym.make(name)), gym.make(name)
    env.set_seed(3)
    seen, _ = bare.reset(seed=3)
    for step in env.rollout(9):
        graph = step["graph"]
        fields = ["x_0", "x_1", "x_2"] if name == "Blackjack-v1" else ["x"]
        assert (
            torch.cat([graph[field] for field in fields]).ravel().tolist()
            == np.ravel(seen).tolist()
        )
        assert (len(graph[fields[0]]), graph["edge_index"].shape) == (1, (2, 0))
        seen, reward, *_ = bare.step(step["action"].numpy()[()])
        assert step["next", "reward"].item() == pytest.approx(reward)


def test_taxi_never_takes_a_masked_action():
    taxi = gym.make(next(name for name in gym.registry if name.startswith("Taxi")))
    steps = gr.from_gymnasium(taxi).rollout(40)
    for step in steps:
        assert taxi.unwrapped.action_mask(int(step["graph", "x"]))[step["action"]]


def test_the_entries_of_a_dict_become_fields_of_the_node():
    image, nested = spaces.Box(0, 255, (2, 2, 3), np.uint8), spaces.Dict(on=spaces.MultiBinary(2))
    space = spaces.Dict(
        image=image, lamp=nested, batch=spaces.Discrete(3, start=7), note=spaces.Text(4)
    )
    seen = space.sample()
    env = gr.from_gymnasium(Still(seen, spaces.Discrete(2), space))
    step = env.rollout(1, gr.GraphActor(env))[0]
    assert step["graph", "image"].tolist() == [seen["image"].tolist()]
    assert step["graph", "lamp_on"].tolist() == [seen["lamp"]["on"].tolist()]
    assert (step["graph", "x_batch"].tolist(), step["note"]) == ([seen["batch"] - 7], seen["note"])


class Dials(gym.Env):
    """Pays for copying a sign with a float, and for a notch that depends on it."""

    observation_space = spaces.Dict(sign=spaces.Box(-1, 1, (1,)), noise=spaces.Box(0, 1, (3,)))
    action_space = spaces.Tuple([spaces.Box(-1, 1, (2, 1)), spaces.Box(4, 6, (1, 1), np.int32)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return {"sign": np.float32([self.sign]), "noise": self.np_random.random(3, np.float32)}, {}

    def step(self, action):
        assert action in self.action_space
        dials, notch = action
        return (
            None,
            (notch.item() == 5 + self.sign) - abs(dials - self.sign / 2).mean(),
            True,
            False,
            {},
        )


def test_an_env_without_a_graph_and_with_a_mixed_action_is_learned():
    algorithm = gr.PPO(frames_per_batch=256, lr=0.01)
    assert puzzles.score(lambda: gr.from_gymnasium(Dials()), algorithm, 2048) > 0.75  # blind: 0


def ending(kind, terminated):
    seen, space, spec = path_of(kind, 3)
    if kind == "space":
        seen = {"graph": seen, "day": 2, "note": "hi"}
        space = spaces.Dict(graph=GRAPH, day=spaces.Discrete(2, start=1), note=spaces.Text(2))
    inner = Still(seen, spaces.Discrete(3), space)
    inner.step = lambda action: (None, 1.0, terminated, not terminated, {})
    return gr.from_gymnasium(inner, spec=spec, action=None if kind == "none" else select_node(kind))


@pytest.mark.parametrize("kind", ["space", "dict", "heterogeneous", "networkx", "none"])
def test_none_is_an_empty_graph_only_after_a_termination(kind):
    final = ending(kind, True).rollout(3)[-1]["next"]
    assert len(final["graph", "job", "x"] if kind == "heterogeneous" else final["graph", "x"]) == 0
    assert (final["reward"].item(), final["terminated"].item()) == (1, True)
    with pytest.raises(ValueError, match="truncated step needs a real one"):
        ending(kind, False).rollout(3)


def test_an_empty_final_graph_serves_dqn_and_the_reverse_wrapper():
    dqn = gr.DQN(frames_per_batch=8, warmup_frames=0, updates=2)
    run = gr.train(lambda: ending("pyg", True), dqn, frames=16, num_envs=2, validations=0)
    assert all(np.isfinite(value) for _, value in run.metrics["train/grad_norm"])
    view = gr.to_gymnasium(ending("pyg", True), max_options=3)
    view.reset()
    seen, _, terminated, *_ = view.step(0)
    assert terminated
    assert seen in view.observation_space
    assert seen["action_mask"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("wrap", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward])
def test_running_statistics_are_refused_unless_they_are_frozen(wrap):
    scaled = wrap(Still(np.float32([3, 5]), spaces.Discrete(2), spaces.Box(0, 9, (2,))))
    with pytest.raises(ValueError, match=f"statistics in {wrap.__name__}"):
        gr.from_gymnasium(gym.wrappers.TimeLimit(scaled, 9))
    scaled.update_running_mean = False
    assert gr.from_gymnasium(scaled).reset()["graph", "x"].tolist() == [[3, 5]]


def test_the_env_is_not_asked_for_a_mask_after_a_termination():
    seen, space, _ = path_of("none", 1)
    inner, masks = Still(seen, spaces.Discrete(2), space), [[0, 1]]
    inner.action_masks = masks.pop
    inner.step = lambda action: (seen, action, True, False, {})
    assert gr.from_gymnasium(inner).rollout(3)["next", "reward"].tolist() == [[1]]


@pytest.mark.parametrize(
    ("seed", "expected"), [(7, 7), (2**31, 0), (np.uint32(2968811710), 821328062)]
)
def test_a_seed_fits_a_signed_int_and_serves_one_reset(seed, expected):
    env, inner = on_path("none", 1, spaces.Discrete(2), None)
    team = Team()
    for wrapped in (env, gr.from_pettingzoo(team, [])):
        wrapped._set_seed(seed)
        wrapped.reset()
        wrapped.reset()
    assert inner.seeds == team.seeds == [expected, None]
    assert type(inner.seeds[0]) is int


@pytest.mark.parametrize(
    ("method", "old", "message"),
    [
        ("reset", lambda: np.zeros(2), "takes no seed"),
        ("reset", lambda seed: np.zeros(2), r"must return \(observation, info\)"),
        ("step", lambda action: (np.zeros(2), 0.0, False, {}), "got 4 values"),
    ],
)
def test_the_old_api_is_named(method, old, message):
    env, inner = on_path("none", 1, spaces.Discrete(2), None)
    setattr(inner, method, old)
    with pytest.raises(TypeError, match=f"{message}.*old 'gym' package.*Gymnasium 1.2"):
        env.rollout(2)


def test_an_env_of_the_old_gym_package_is_named():
    with warnings.catch_warnings(action="ignore"):
        import gym as old_gym

        env = old_gym.make("CartPole-v1")
    with pytest.raises(TypeError, match=r"from gym.spaces.*Gymnasium 1.2"):
        gr.from_gymnasium(env)


def test_an_old_gymnasium_is_named(monkeypatch):
    monkeypatch.setattr(gym, "__version__", "0.29.1")
    with pytest.raises(ImportError, match=r"Gymnasium 1.2 or later, and 0.29.1 is installed"):
        runpy.run_path(find_spec("graphrl.integrations.spaces").origin)  # each adapter imports it


BOX = spaces.Box(0, 1, (2,))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: gym.make_vec("CartPole-v1", 2), {}, "got a vector env"),
        (Team, {}, "Use from_pettingzoo"),
        (Dials, {"action": gr.SelectNode()}, "has no spaces.Graph"),
        (Dials, {"env_action": max}, "Pass both"),
        (lambda: Still(0, spaces.Box(0, 10**6, (1,), int), BOX), {}, "more than 10,000"),
        (lambda: Still(0, BOX, spaces.Dict(x=BOX, edge_index=BOX)), {}, "pass spec="),
        (lambda: Still(path_of("pyg", 2)[0], BOX, BOX), {}, "is a Data.*pass spec="),
        (
            lambda: Still(0, BOX, spaces.Dict(a_b=BOX, a=spaces.Dict(b=BOX))),
            {},
            "both be the field",
        ),
        (
            lambda: Still(path_of("pyg", 2)[0], spaces.Dict(a=BOX)),
            {"spec": PLAIN, "action": {"b": Categorical(2)}},
            r"has the parts \['b'\], unlike Dict",
        ),
    ],
)
def test_what_cannot_be_adapted_is_refused(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gr.from_gymnasium(make(), **options).reset()
