"""Agents that are fixed one by one, and self-play, on a game with a known solution."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torchrl.data import Categorical

import graphrl as gr
from graphrl.cli.main import main
from graphrl.inference.fixed import without_fixed

train = partial(gr.train, encoder={"hidden": 16, "depth": 0}, validations=0)
PPO = gr.PPO(frames_per_batch=256, minibatch_size=64, lr=0.01)


class Counters(gr.GraphEnv):
    """Take one or two counters in turn. The last one wins, so leave a multiple of 3."""

    def __init__(self, apart=False):
        spec, self.apart = gr.GraphSpec(nodes={"left": Categorical(8)}), apart
        seat = gr.Agents(Categorical(2), 1 if apart else 2)
        super().__init__(spec, agents={"red": seat, "blue": seat} if apart else seat)

    def new_episode(self):
        self.left, self.order = int(self.rng.choice([4, 5, 7])), ["ada", "bo"]

    def by_group(self, by_id, kind=dict):
        if not self.apart:
            return kind(by_id)
        pairs = {"red": "ada", "blue": "bo"}.items()
        return {group: kind({a: by_id[a] for a in by_id if a == own}) for group, own in pairs}

    def observe(self):
        graph, seats = {"left": [self.left], "edge_index": []}, {"ada": 0, "bo": 0}
        return gr.Observation(
            graph, self.by_group(seats), acting=self.by_group({self.order[0]: 0}, set)
        )

    def act(self, action):
        mover, other = self.order
        taken = 1 + (action["red"] | action["blue"] if self.apart else action)[mover]
        self.left, self.order = max(self.left - taken, 0), [other, mover]
        return gr.Outcome() if self.left else gr.Outcome(self.by_group({mover: 1, other: -1}), True)


def perfect(steps, group="agents"):
    takes_two = steps["graph", "left"].concat().reshape(-1, 1) % 3 == 2
    return steps.set((group, "action"), takes_two.long().expand_as(steps[group, "id"]))


def takes_one(steps):
    return steps.set(("agents", "action"), torch.zeros_like(steps["agents", "id"]))


def test_a_fixed_agent_plays_its_own_seat_and_its_rewards_are_left_out():
    # Ada can always win. Taking one at a time, she always loses to perfect play.
    assert set(gr.evaluate(perfect, Counters, fixed={"bo": takes_one}).returns) == {1}
    lost = gr.evaluate(takes_one, Counters, fixed={"bo": perfect}).means()
    assert (lost["return"], lost["agents/return"]) == (-1, -1)
    assert set(gr.evaluate(takes_one, Counters, fixed={"ada": perfect}).returns) == {-1}
    blue = partial(perfect, group="blue")
    apart = partial(Counters, True)
    assert gr.evaluate(gr.RandomPolicy(apart()), apart, fixed={"bo": blue}).mean_return < 0


@pytest.mark.parametrize(
    "algorithm",
    [
        PPO,
        gr.DQN(warmup_frames=256, lr=0.01, tau=0.2, updates=32),
        gr.REINFORCE(frames_per_batch=256, minibatch_size=128, lr=0.02),
    ],
)
def test_an_agent_learns_to_beat_a_fixed_one_of_its_group(algorithm):
    run = train(Counters, algorithm, frames=3072, fixed={"bo": perfect})
    assert set(gr.evaluate(run.policy, Counters).returns) == {1}


def test_a_frozen_copy_keeps_its_own_memory_and_the_run_stores_it(tmp_path):
    ppo = gr.PPO(frames_per_batch=64, memory=True, lr=0.1)
    first = train(Counters, ppo, frames=64)
    steps = gr.vectorize(Counters, 2).rollout(
        3, train(Counters, ppo, frames=64, fixed={"bo": first}).policy
    )
    for name in ("memory", "next_memory"):
        theirs = steps["agents", "of", "agent bo", name]
        replayed = steps[:, 0].exclude(("agents", "memory"), ("agents", "next_memory"), "next")
        torch.testing.assert_close(theirs[:, 0], first.policy(replayed)["agents", name])
    assert steps["agents", "of", "agent bo", "memory"][:, 1].equal(theirs[:, 0])

    train(Counters, ppo, frames=64, init=first, fixed={"bo": first}, out=tmp_path)
    run = train(Counters, ppo, frames=128, out=tmp_path, resume=True)
    assert run.config["fixed"] == {"agents/bo": "custom"}
    assert gr.evaluate(gr.load_run(tmp_path).policy, Counters) == gr.evaluate(run.policy, Counters)
    assert main(["eval", str(tmp_path), "--trust", "fixed.bo=random", "--episodes=2"]) == 0
    assert main(["eval", str(tmp_path), "--trust", "fixed.boo=random"]) == 1


@pytest.mark.parametrize(("apart", "options"), [(False, {}), (True, {"workers": 1})])
def test_self_play_finds_the_winning_moves_and_reports_each_seat(apart, options):
    env = partial(Counters, apart)
    run = train(env, PPO, frames=5120, self_play=True, validations=2, **options)
    rival = partial(perfect, group="blue" if apart else "agents")
    assert set(gr.evaluate(run.policy, env, fixed={"bo": rival}).returns) == {1}
    first, second = ("red", "blue") if apart else ("seat_0", "seat_1")
    last = {name: rows[-1][1] for name, rows in run.metrics.items()}
    assert last[f"validation/random/{first}/wins"] == last[f"validation/pool/{first}/wins"] == 1
    wins, draws, losses = (
        last[f"validation/random/{second}/{end}"] for end in ("wins", "draws", "losses")
    )
    assert (draws, wins + losses) == (0, 1)
    assert last["validation/return"] == pytest.approx((1 + wins - losses) / 2)
    assert without_fixed(run.policy) is run.policy


@pytest.mark.parametrize("self_play", [False, True])
def test_reinforce_learns_a_zero_sum_game_within_one_group(self_play):
    reinforce = gr.REINFORCE(frames_per_batch=256, minibatch_size=128, lr=0.02)
    run = train(Counters, reinforce, frames=5120, self_play=self_play)
    assert set(gr.evaluate(run.policy, Counters, fixed={"bo": perfect}).returns) == {1}


@pytest.mark.parametrize(
    "algorithm",
    [
        gr.PPO(frames_per_batch=16, memory=True),
        gr.DQN(frames_per_batch=16, warmup_frames=0, updates=1),
    ],
)
def test_the_pool_is_bounded_and_a_resumed_run_goes_on_with_it(algorithm, tmp_path):
    def pool():
        tensors = load_file(tmp_path / "last.safetensors")
        return [
            tensors[name]
            for name in sorted(tensors)
            if name.startswith("pool.") and name.endswith("mix.weight")
        ]

    train(Counters, algorithm, frames=16 * 12, self_play=True, out=tmp_path)
    before = pool()
    train(Counters, algorithm, frames=16 * 13, out=tmp_path, resume=True)
    assert len(before) == len(pool()) == 8
    assert sum(any(old.equal(new) for new in pool()) for old in before) >= 7
    with pytest.raises(ValueError, match="self_play=True"):
        train(Counters, algorithm, frames=999, out=tmp_path, resume=True, self_play=False)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Counters, {"fixed": {"cy": "random"}}, "no agent had that id"),
        (
            partial(Counters, True),
            {"self_play": True, "fixed": {"red": "random"}},
            "this env has 1",
        ),
        (Counters, {"self_play": True, "learners": 2}, "one learner"),
        (Counters, {"self_play": True, "num_envs": 6, "workers": 2}, "num_envs=8 or more"),
        (partial(Counters, True), {"fixed": {"ada": "random", "bo": "random"}}, "Every group"),
        (Counters, {"self_play": True, "fixed": {"bo": "random"}}, "cannot be fixed"),
    ],
)
def test_what_cannot_be_played_is_refused(env, options, message):
    with pytest.raises(ValueError, match=message):
        train(env, PPO, frames=1, **options)


def test_with_each_agent_fixed_by_its_id_there_is_nothing_to_train():
    with pytest.raises(ValueError, match="Every agent is fixed"):
        train(Counters, PPO, frames=1, fixed={"ada": "random", "bo": "random"})


def test_the_commands_show_standings_in_rows_and_say_how_to_meet_a_rival(tmp_path, capsys):
    config, out = tmp_path / "game.yaml", str(tmp_path / "runs")
    config.write_text(f"env: {__name__}:Counters\nself_play: true\nframes: 64\nvalidations: 1\n")
    assert main(["train", str(config), "--seeds=0", "--out", out]) == 0
    assert "validation/random/seat_0/wins" in capsys.readouterr().out
    assert main(["eval", out, "--trust"]) == 1
    assert "Name one of the runs in it" in capsys.readouterr().err
    assert main(["eval", f"{out}/seed_0", "--trust", "--episodes=2"]) == 0
    assert "add fixed.AGENT=random" in capsys.readouterr().err
