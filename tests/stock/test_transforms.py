"""TorchRL's transforms on fields and on agents: right, or refused."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torchrl import envs

import graphrl as gr
from tests.support import RICH, Churn, Drift, cast, seen

X = ("graph", "x")
FORMS = [Drift, partial(gr.vectorize, Drift, 2)]


def first_node(tensordict):
    return tensordict.set("action", torch.zeros(tensordict.shape, dtype=torch.int64))


def rows_of(env, length=20):
    env.set_seed(0)
    steps = env.rollout(length, first_node, break_when_any_done=False)
    return gr.GraphBatcher(RICH)(steps).data.x


@pytest.mark.parametrize("make", FORMS)
def test_observation_norm_scales_each_column(make):
    loc, scale = torch.tensor([1.0, -2]), torch.tensor([3.0, 0.5])
    scaled = make().append_transform(envs.ObservationNorm(loc, scale, in_keys=[X]))
    assert_close(rows_of(scaled), rows_of(make()) * scale + loc)


def stretched(make):
    shift = envs.ObservationNorm(torch.tensor([5.0, -9]), torch.tensor([3.0, 0.1]), in_keys=[X])
    return make().append_transform(shift)


def test_observation_norm_measures_each_column_over_all_rows():
    env = stretched(FORMS[1]).append_transform(envs.ObservationNorm(in_keys=[X]))
    env.transform[-1].init_stats(300, reduce_dim=(0, 1), cat_dim=1)
    rows = rows_of(env, 100)
    assert_close(rows.mean(0), torch.zeros(2), atol=0.2, rtol=0)
    assert_close(rows.std(0), torch.ones(2), atol=0.2, rtol=0)


def test_vec_norm_over_the_batch_measures_each_column():
    norm = envs.VecNormV2(in_keys=[X], decay=1.0, reduce_batch_dims=True)
    rows = rows_of(stretched(FORMS[1]).append_transform(norm), 100)[100:]
    assert_close(rows.mean(0), torch.zeros(2), atol=0.3, rtol=0)
    assert_close(rows.std(0), torch.ones(2), atol=0.2, rtol=0)


@pytest.mark.parametrize("make", FORMS)
@pytest.mark.parametrize(
    ("transform", "alternative"),
    [
        (partial(envs.VecNormV2, in_keys=[X]), "ObservationNorm"),
        (partial(envs.CatFrames, 2, dim=-1, in_keys=[X]), "memory=True"),
    ],
)
def test_a_transform_with_a_state_for_each_row_is_refused(make, transform, alternative):
    with pytest.raises((RuntimeError, ValueError), match=alternative):
        rows_of(make().append_transform(transform()))


@pytest.mark.parametrize("make", [Churn, partial(gr.vectorize, Churn, 2)])
def test_reward_sum_gives_each_agent_its_own_return(make):
    env = make().append_transform(envs.RewardSum([("agents", "reward")]))
    env.set_seed(0)
    steps = env.rollout(40, gr.RandomPolicy(env), break_when_any_done=False)
    ended = 0
    for row in steps.reshape(-1, 40):
        totals = {}
        for step in row:
            after = step["next", "agents"]
            for slot in step["agents", "mask"].nonzero()[:, 0].tolist():
                totals[slot] = totals.get(slot, 0) + after["reward"][slot]
                assert_close(after["episode_reward"][slot], totals[slot])
                if after["done"][slot]:
                    ended += 1
                    del totals[slot]
    assert ended > 10


def test_in_a_loop_by_hand_only_our_reward_sum_is_taken():
    def play_by_hand(transform):
        env = Churn().append_transform(transform)
        env.set_seed(0)
        state = env.reset()
        for _ in range(30):
            state = env.maybe_reset(env.step_mdp(env.step(gr.RandomPolicy(env)(state))))

    play_by_hand(gr.AgentRewardSum())
    with pytest.raises(ValueError, match="AgentRewardSum"):
        play_by_hand(envs.RewardSum([("agents", "reward")]))


def test_a_reward_sum_that_the_env_cannot_clear_is_refused():
    summed = envs.RewardSum([("agents", "reward")], [("agents", "total")])
    with pytest.raises(ValueError, match="AgentRewardSum"):
        gr.GraphActor(Churn().append_transform(summed))


@pytest.mark.parametrize("batched", [False, True])
def test_statistics_that_would_count_empty_slots_are_refused(batched):
    def make(transform):
        script = [seen({"a": 0}, features={"a": [5.0]})] * 3
        single = partial(cast, script, observation=1)
        return (gr.vectorize(single, 2) if batched else single()).append_transform(transform)

    key = ("agents", "observation")
    measured = make(envs.ObservationNorm(in_keys=[key]))
    measured.transform.init_stats(4, reduce_dim=tuple(range(2 + batched)), cat_dim=0)
    for env in (measured, make(envs.VecNormV2(in_keys=[key]))):
        with pytest.raises(ValueError, match="would count the empty slots"):
            gr.GraphActor(env)
    given = make(envs.ObservationNorm(1.0, 2.0, in_keys=[key]))
    assert given.rollout(1, gr.GraphActor(given))[key][..., 0, 0].unique().tolist() == [11]
