"""PettingZoo's turn-based envs, named groups and state."""

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from mpe2 import simple_tag_v4
from pettingzoo import AECEnv, ParallelEnv
from torchrl.envs import ExplorationType, set_exploration_type

import graphrl as gr
from tests.support import randomize

PLAYERS = ["player_1", "player_2"]
TINY = {"num_envs": 2, "encoder": {"hidden": 4, "depth": 1}, "validations": 0}


def tictactoe(**options):
    return gr.from_pettingzoo(pettingzoo.make("aec", "classic/tictactoe_v3"), [], **options)


def tag(form="parallel_env", **options):
    bare = getattr(simple_tag_v4, form)(num_adversaries=2, max_cycles=3)
    return gr.from_pettingzoo(bare, [(0, 1), (0, 2), (1, 2)], undirected=True, **options)


def replay(bare, seed, actions):
    """The rewards of each agent in PettingZoo's own loop, and who acted."""
    bare.reset(seed=seed)
    totals, order, actions = dict.fromkeys(bare.agents, 0), [], iter(actions)
    for agent in bare.agent_iter():
        _, reward, terminated, truncated, _ = bare.last()
        totals[agent] += reward
        order += [] if terminated or truncated else [agent]
        bare.step(None if terminated or truncated else next(actions))
    return totals, order


@pytest.mark.parametrize("make", [tictactoe, lambda: tag("env")])
@pytest.mark.parametrize("seed", range(2))
def test_turns_and_rewards_are_those_of_pettingzoos_own_loop(make, seed):
    env = make()
    env.set_seed(seed)
    totals, order, actions = {}, [], []
    for step in env.rollout(20, gr.RandomPolicy(env)).unbind(0):
        for group in env.full_action_spec.keys():
            for slot, number in enumerate(step[group, "id"].tolist()):
                agent = env.agent_name(number)
                totals[agent] = totals.get(agent, 0) + step["next", group, "reward"][slot].item()
                if step[group, "mask"][slot]:
                    order.append(agent)
                    actions.append(step[group, "action"][slot].item())
    expected, expected_order = replay(make().env, seed, actions)
    assert order == expected_order
    assert totals == pytest.approx(expected, abs=1e-5)
    assert step["next", "truncated"].item() == (make is not tictactoe)
    if make is not tictactoe:  # the values at the time limit are those of the next turn
        assert step["next", "adversary", "mask"].tolist() == [True, False]


@pytest.mark.parametrize("make", [tictactoe, lambda: tag("env", state=True)])
def test_a_turn_based_env_passes_the_check_and_trains(make):
    gr.check_env(make, episodes=2)
    for algorithm in (
        gr.PPO(frames_per_batch=16),
        gr.DQN(frames_per_batch=16, warmup_frames=0, updates=1),
    ):
        assert gr.train(make, algorithm, frames=32, **TINY).metrics["train/grad_norm"][-1][1] > 0


def test_a_controller_plays_in_pettingzoos_own_loop():
    env = tictactoe()
    actor = randomize(gr.GraphActor(env, memory=True))
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = env.rollout(9, actor)
    control, bare, taken = gr.Controller(actor, env), env.env, []
    bare.reset()
    for _ in bare.agent_iter():
        observation, *_, info = bare.last()
        taken.append(control(observation, info))
        bare.step(taken[-1])
    assert taken == [*steps["agents", "action"][steps["agents", "mask"]].tolist(), None, None]


def test_groups_give_two_sides_with_equal_spaces_a_policy_each():
    def sides():
        return tictactoe(groups={"x": PLAYERS[:1], "o": PLAYERS[1:]})

    options = TINY | {"validations": 1, "fixed": {"o": "random"}}
    run = gr.train(sides, gr.PPO(frames_per_batch=16), frames=16, **options)
    ((_, x),), ((_, o),) = (run.metrics[f"validation/{side}/return"] for side in "xo")
    assert x == -o
    assert list(tictactoe(groups={"players": PLAYERS}).full_action_spec.keys()) == ["players"]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": ["adversary_0", "adversary_1"]}, "'agent_0' once, not 0"),
        ({"a": ["adversary_0", "adversary_1"], "b": ["agent_0", "adversary_0"]}, "not 2 times"),
        ({"a": ["adversary_0"], "b": ["agent_0", "adversary_1"]}, "need equal spaces"),
        ({"a": ["adversary_7"]}, "possible_agents are"),
        ({"a": "adversary_0"}, "must list the agents"),
    ],
)
def test_groups_must_divide_the_agents_by_their_spaces(groups, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tag(groups=groups)


def test_the_state_is_a_field_that_a_controller_does_not_ask_for():
    env = tag(state=True)
    assert env.reset()["graph", "state"].numpy() == pytest.approx(env.env.state())
    algorithm = gr.PPO(frames_per_batch=8, critic_only=["state"])
    run = gr.train(lambda: tag(state=True), algorithm, frames=8, **TINY)
    env.env.state = None
    assert set(gr.Controller(run.policy, env)(*env.env.reset())) == set(env.env.agents)
    with pytest.raises(ValueError, match="needs a state_space"):
        tictactoe(state=True)


class Bounty(ParallelEnv):
    """``late`` joins with a reward of 5. ``early`` leaves after a step, and is paid after that."""

    possible_agents = ["early", "late"]

    def __init__(self, posthumous):
        self.posthumous = posthumous

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = ["early"]
        return {"early": np.zeros(1)}, {}

    def step(self, actions):
        if "early" in actions:
            self.agents = ["late"]
            return {"late": np.zeros(1)}, {"early": 1, "late": 5}, {"early": True}, {}, {}
        self.agents = []
        return {}, {"early": self.posthumous, "late": 2}, {"late": True}, {}, {}


def test_a_reward_for_an_agent_that_did_not_act_is_kept_or_refused():
    def returns(posthumous):
        def env():
            return gr.from_pettingzoo(Bounty(posthumous), [])

        return gr.evaluate(gr.RandomPolicy(env()), env, episodes=1).agent_returns["agents"]

    assert returns(0) == [1, 5 + 2]
    with pytest.raises(ValueError, match=r"\['early'\] got rewards"):
        returns(3)


class Auction(AECEnv):
    """Four bids. Bid n pays the other agent n, and an agent sees nothing before its first turn."""

    possible_agents = ["a", "b"]

    def __init__(self, in_rewards=1, in_last=1):
        self.in_rewards, self.in_last = in_rewards, in_last

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.bids, self.shown = ["a", "b"], "a", 0, {"a": [7]}
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            {"a": 0, "b": 0} for _ in range(4)
        )
        self.infos = {"a": {}, "b": {}}

    def observe(self, agent):
        return np.float32(self.shown[agent])

    def step(self, action):
        bidder, self.bids = self.agent_selection, self.bids + 1
        self.agent_selection = other = "ab"[self.bids % 2]
        self.shown[other] = [self.bids]
        self.rewards = {bidder: 0, other: self.bids * self.in_rewards}
        self._cumulative_rewards = {bidder: 0, other: self.bids * self.in_last}
        self.terminations = dict.fromkeys("ab", self.bids == 4)


@pytest.mark.parametrize(("in_rewards", "in_last"), [(1, 1), (1, 0), (0, 1)])
def test_a_reward_counts_once_whether_rewards_or_last_has_it(in_rewards, in_last):
    steps = gr.from_pettingzoo(Auction(in_rewards, in_last), []).rollout(9)
    assert steps["next", "agents", "reward"][..., 0].tolist() == [[0, 1], [2, 0], [0, 3], [4, 0]]


def test_rewards_that_last_contradicts_are_refused():
    with pytest.raises(ValueError, match=r"last\(\) pays 'b' 2.0, and its rewards .* up to 1.0"):
        gr.from_pettingzoo(Auction(1, 2), []).rollout(9)


def test_an_agent_has_zeros_until_the_env_can_observe_for_it():
    steps = gr.from_pettingzoo(Auction(), []).rollout(2)
    assert [step["graph", "x"].ravel().tolist() for step in steps] == [[7, 0], [7, 1]]
