"""Optional and dependent selections through the Gymnasium adapters."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import graphrl as gr
from tests import puzzles

MAYBE = gr.SelectNode(optional=True)


class Path(gymnasium.Env):
    """The path 0 -> 1 -> 2. It notes each action."""

    observation_space = spaces.Dict(
        graph=spaces.Graph(spaces.Box(0, 1, (1,)), spaces.Discrete(1)), luck=spaces.Box(0, 1, (1,))
    )

    def __init__(self, action_space, mask=None):
        self.action_space, self.taken = action_space, []
        self.info = {} if mask is None else {"action_mask": mask}

    def reset(self, seed=None, options=None):
        links = np.array([[0, 1], [1, 2]])
        graph = spaces.GraphInstance(np.zeros((3, 1), np.float32), np.zeros(2, int), links)
        return {"graph": graph, "luck": np.ones(1, np.float32)}, self.info

    def step(self, action):
        assert self.action_space.contains(action)
        self.taken.append(action)
        return self.reset()[0], 0.0, False, False, self.info


def taken(space, action, mask=None):
    env = gr.from_gymnasium(Path(space, mask), action=action)
    steps = env.rollout(60, gr.RandomPolicy(env))
    return env.env.taken, steps


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(4), None, {0: 0, 1: 1, 2: 2, -1: 3}),
        (spaces.Discrete(4), [1, 0, 1, 0], {0: 0, 2: 2}),
        (spaces.Discrete(4), [0, 0, 0, 1], {-1: 3}),
        (spaces.Discrete(4), [0, 1, 0], {1: 1, -1: 3}),
        (spaces.Discrete(6), [1, 0, 0, 0, 0, 1], {0: 0, -1: 5}),
        (spaces.Discrete(6), [1, 0, 0, 1, 0, 0], {0: 0, -1: 3}),
        (spaces.Discrete(4, start=-1), None, {0: 0, 1: 1, 2: 2, -1: -1}),
        (spaces.Discrete(4, start=-1), [0, 1, 0, 1], {0: 0, 2: 2}),
    ],
)
def test_the_action_beyond_the_nodes_passes(space, mask, expected, recwarn):
    actions, steps = taken(space, MAYBE, mask)
    assert set(zip(steps["action"].tolist(), actions, strict=True)) == set(expected.items())
    assert not [warning for warning in recwarn if "select no" in str(warning.message)]


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (spaces.Discrete(3), MAYBE, "needs one more"),
        (spaces.MultiDiscrete([3, 3]), gr.SelectEdge(optional=True), "has no pass"),
    ],
)
def test_a_space_without_room_for_a_pass_is_refused(space, action, message):
    with pytest.raises(ValueError, match=message):
        taken(space, action)


def test_a_later_part_obeys_the_envs_mask_and_is_filled_in_after_a_pass():
    space = spaces.Tuple([spaces.Discrete(4), spaces.Discrete(3)])
    action = (MAYBE, gr.After(0, gr.SelectNode(), among="neighbors"))
    assert set(taken(space, action)[0]) == {(0, 1), (1, 2), (3, 0)}
    assert set(taken(space, action, ([1, 1, 1, 1], [1, 0, 1]))[0]) == {(1, 2), (3, 0)}


def test_a_controller_needs_no_entry_that_only_the_critic_read():
    def env():
        return gr.from_gymnasium(Path(spaces.Discrete(4), [0, 0, 0, 1]), action=MAYBE)

    algorithm = gr.PPO(frames_per_batch=4, critic_only=["luck"])
    run = gr.train(env, algorithm, frames=4, num_envs=1, validations=0)
    seen, info = env().env.reset()
    assert gr.Controller(run.policy, env())({"graph": seen["graph"]}, info) == 3


def test_to_gymnasium_passes_with_the_action_after_the_last_option():
    view = gr.to_gymnasium(puzzles.PickOrPass(), max_options=6)
    check_env(view, skip_render_check=True)
    for seed in range(4):
        seen, _ = view.reset(seed=seed)
        marks = seen["graph"].nodes
        assert seen["action_mask"].tolist() == [1] * len(marks) + [0] * (6 - len(marks)) + [1]
        assert view.step(6)[1] == -marks.max()
