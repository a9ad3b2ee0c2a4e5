"""Gymnasium envs with a tuple of agents."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import graphrl as gr


class Copy(gymnasium.Env):
    """Each agent earns 1 for naming the bit that it sees. The first ends a step early."""

    observation_space = spaces.Tuple([spaces.Box(0, 1, (1,))] * 3)
    action_space = spaces.Tuple([spaces.Discrete(2, start=5)] * 3)

    def look(self):
        self.bits = self.np_random.integers(2, size=3)
        return tuple(self.bits.astype(np.float32)[:, None])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, actions):
        assert self.action_space.contains(actions)
        self.time += 1
        rewards = [float(action - 5 == bit) for action, bit in zip(actions, self.bits, strict=True)]
        rewards[0] *= self.time == 1
        ended = [True, self.time == 2, self.time == 2]
        return self.look(), rewards, ended, False, {"heat": 3}


def copying():
    return gr.from_gymnasium(Copy(), edges="all", costs=["heat"])


def test_it_trains_and_a_controller_takes_and_gives_the_envs_own_tuples():
    gr.check_env(copying)
    assert copying().reset()["graph", "edge_index"].shape == (2, 6)
    ppo = gr.PPO(frames_per_batch=128, lr=0.01)
    run = gr.train(copying, ppo, frames=1024, encoder={"hidden": 16, "depth": 1}, validations=0)
    means = gr.evaluate(run.policy, copying).means()
    assert (means["return"], means["costs/heat"]) == (5, 6)
    bare = Copy()
    control = gr.Controller(run.policy, gr.from_gymnasium(bare, edges="all"))
    seen, rewards, ended, _, _ = bare.step(control(bare.reset(seed=1)[0]))
    assert rewards == [1, 1, 1]
    assert bare.step(control(seen, terminated=ended))[1] == [0, 1, 1]


def test_edges_go_by_the_agents_numbers():
    env = gr.from_gymnasium(Copy(), edges=[(0, 2)])
    assert env.reset()["graph", "edge_index"].tolist() == [[0], [2]]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Copy, {}, "several agents. Pass edges='all'"),
        (Copy, {"edges": "full"}, "must be 'all'"),
        (Copy, {"edges": "all", "action": gr.SelectNode()}, "leave spec, action"),
        (lambda: gymnasium.make("CartPole-v1"), {"edges": "all"}, "each a Tuple"),
    ],
)
def test_what_does_not_fit_is_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        gr.from_gymnasium(make(), **options).rollout(1)


def test_a_mask_reads_the_envs_info_and_a_single_reward_counts_once():
    class Team(Copy):
        def reset(self, seed=None, options=None):
            return super().reset(seed=seed)[0], {"allowed": [1, 0]}

        def step(self, actions):
            assert actions == (5, 5, 5)
            seen, _, ended, cut, _ = super().step(actions)
            return seen, 6.0, ended, cut, {"allowed": [1, 0]}

    def make():
        return gr.from_gymnasium(
            Team(), edges="all", mask=lambda agent, seen, info: info["allowed"]
        )

    assert gr.evaluate(gr.RandomPolicy(make()), make, episodes=2).returns == [12, 12]
