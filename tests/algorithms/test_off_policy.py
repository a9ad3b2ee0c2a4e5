import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchrl.data import Categorical
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import DQNLoss, SoftUpdate

import graphrl as gr
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.off_policy import n_step
from graphrl.policy.networks import NetworkOptions, Networks
from graphrl.runs.checkpoint import weights_of
from tests import puzzles
from tests.support import FLAG, Churn, Scripted, cast, learner_of, randomize, seeds, seen, zero

MASKED = gr.GraphSpec(nodes={"x": 1, "ok": FLAG})


def graph(values, ok=None):
    return gr.Observation({"x": values, "ok": ok or [True] * len(values), "edge_index": []})


class Echo(nn.Module):
    def forward(self, data):
        return data.x


def loss_of(learner, steps):
    return learner.loss(0, gr.FlatSteps(steps), gr.FlatSteps(steps["next"]))[0]


def echo_q(env):
    """The value of a node is its feature."""
    q = zero(gr.GraphQ(env, encoder=Echo()))
    with torch.no_grad():
        head = q.network.heads["action"]
        head.hidden.rows.weight[0, 0] = head.out.weight[0, 0] = 1
    return q


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(
    ("following", "ending", "target"),
    [
        (graph([9, 2, 5], [False, True, True]), {}, 5.5),
        (graph([]), {"terminated": True}, 1),
        (graph([]), {"truncated": True}, 1),
        (graph([10]), {"truncated": True}, 10),
        (graph([10]), {"terminated": True}, 1),
    ],
)
def test_the_target_of_the_stock_loss(following, ending, target, double):
    env = Scripted(
        [graph([0]), following], [gr.Outcome(1, **ending)], MASKED, action=gr.SelectNode(mask="ok")
    )
    loss = DQNLoss(echo_q(env), double_dqn=double)
    loss.make_value_estimator(gamma=0.9)
    SoftUpdate(loss, tau=0.1)
    steps = gr.GraphBatcher(MASKED).pack(env.rollout(1))
    assert loss(steps)["loss"].item() == pytest.approx(target**2)


def test_exploration_is_uniform_over_the_legal_options():
    observation = graph([9, 2, 5], [False, True, True])
    env = Scripted([observation] * 2, spec=MASKED, action=gr.SelectNode(mask="ok"))
    steps, policy = gr.GraphBatcher(MASKED).pack(env.reset()).expand(4000), echo_q(env).policy(0.5)
    shares = policy(steps.copy())["action"].bincount() / 4000
    assert shares.tolist() == pytest.approx([0, 0.25, 0.75], abs=0.03)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert policy(steps.copy())["action"].eq(2).all()


@given(seeds, st.integers(1, 4))
def test_n_step_targets_equal_a_plain_loop_over_each_trajectory(seed, n):
    env = gr.vectorize(Churn, 2)
    env.set_seed(seed)
    batch = env.rollout(10, break_when_any_done=False)
    batch["next", "t"] = torch.arange(10).expand(2, 10)
    out, raw = n_step(batch, EnvSchema.of(env).groups, n, 0.5), batch["next", "agents"]
    for e, t, slot in batch["agents", "mask"].nonzero().tolist():
        found, last = out["next", "agents"][e, t, slot], int(out["next", "t"][e, t])
        total, ended = 0, False
        for k in range(t, last + 1):
            assert k == last or not batch["next", "done"][e, k]
            total += 0 if ended else 0.5 ** (k - t) * raw["reward"][e, k, slot].item()
            ended = ended or bool(raw["terminated"][e, k, slot])
        assert (found["reward"].item(), bool(found["terminated"])) == (
            pytest.approx(total, abs=1e-5),
            ended,
        )
        assert out["agents", "steps_to_next_obs"][e, t, slot] == last - t + 1 <= n
        assert ended or found["id"] == batch["agents", "id"][e, t, slot]
        early = last == 9 or batch["next", "done"][e, last] or raw["truncated"][e, last].any()
        assert early or last == t + n - 1


def test_a_groups_loss_discounts_by_its_steps_and_skips_empty_slots():
    outcomes = [gr.Outcome({"a": 1}), gr.Outcome({"a": 2}, truncated=True)]
    env = gr.vectorize(lambda: cast([seen({"a": 0})] * 3, outcomes), 1)
    learner = learner_of(gr.DQN(gamma=0.5, n_steps=2), env)
    for q in (learner.policy.q, learner.targets[0]):
        zero(q).network.base.bias.data.fill_(8)
    steps = learner.transitions(env.rollout(2))
    # Targets 1 + 1 + 2 and 2 + 4, against values of 8, under the Huber loss.
    assert loss_of(learner, steps).item() == pytest.approx((3.5 + 1.5) / 2)


@pytest.mark.parametrize("kind", ["sum", "monotonic"])
def test_a_mixer_is_monotonic_and_blind_to_capacity_and_empty_slots(kind):
    small, large = (cast([seen({"a": 1, "b": 2})] * 2, capacity=size) for size in (2, 5))
    env_schema = EnvSchema.of(small)
    networks = Networks(env_schema, NetworkOptions(), True)
    mixer = randomize((networks.sum_mixer if kind == "sum" else networks.mixer)(networks.groups[0]))
    values = torch.tensor([1.0, 3, 7, math.nan, 9], requires_grad=True)

    def team_value(env, in_slots):
        flat = gr.FlatSteps(env.reset())
        agents, _, _ = gr.GraphQ(env).values(flat)
        return mixer(flat, agents, agents.take(in_slots))

    first, second = team_value(small, values[:2]), team_value(large, values)
    assert first.item() == pytest.approx(4 if kind == "sum" else second.item()) == second.item()
    assert torch.autograd.grad(second, values)[0].sign().flatten().tolist() == [1, 1, 0, 0, 0]


def test_the_entropy_target_follows_each_agents_legal_options():
    masks = {"a": [1, 1, 0, 0], "b": [1, 1, 1, 1]}
    observation = seen({"a": 0, "b": 0}, action_mask=masks)
    env = gr.vectorize(lambda: cast([observation] * 2, action=Categorical(4)), 1)
    learner = learner_of(gr.SAC(alpha_init=math.e, target_entropy_weight=0.25), env)
    zero(learner.policy)
    loss = loss_of(learner, learner.transitions(env.rollout(1)))
    (slope,) = torch.autograd.grad(loss, learner.log_alphas[0])
    assert slope.item() == pytest.approx(0.75 * (math.log(2) + math.log(4)) / 2)
    assert loss.isfinite()


@pytest.mark.parametrize("algorithm", [gr.DQN, gr.VDN, gr.QMIX, gr.SAC])
def test_without_agents_no_weight_moves_and_with_churn_all_stay_finite(algorithm):
    empty, busy = gr.vectorize(lambda: cast([seen({})] * 3, capacity=4), 2), gr.vectorize(Churn, 2)
    settings = algorithm(warmup_frames=0, updates=2, prioritized=True)
    learner = learner_of(settings, empty)
    before = {name: value.clone() for name, value in weights_of(learner).items()}
    learner.learn(empty.rollout(2), 0.0)
    assert all(
        torch.equal(before[n], w) for n, w in weights_of(learner).items() if "epsilon" not in n
    )
    assert all(
        map(math.isfinite, learner.learn(busy.rollout(30, break_when_any_done=False), 0.0).values())
    )


@pytest.mark.parametrize(
    ("algorithm", "env", "message"),
    [
        (gr.DQN, puzzles.Aim, "DQN needs .* has Bounded"),
        (gr.DQN, puzzles.Paint, "has PerNode"),
        (gr.SAC, puzzles.Mixed, "SAC takes continuous .* a dict of"),
        (gr.SAC, puzzles.Toll, "has PerEdge"),
        (gr.QMIX, puzzles.PickNode, "QMIX mixes one group"),
        (gr.VDN, puzzles.Doors, "scouts"),
    ],
)
def test_an_algorithm_refuses_an_action_that_it_cannot_take(algorithm, env, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        gr.train(env, algorithm(), frames=10, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("algorithm", [gr.DQN, gr.QMIX, gr.SAC])
def test_a_saved_policy_acts_as_the_trained_one(algorithm, tmp_path):
    settings = algorithm(frames_per_batch=32, warmup_frames=0, updates=2)
    run = gr.train(Churn, settings, frames=64, validations=1, out=tmp_path)
    score = partial(gr.evaluate, env=Churn, episodes=4)
    assert score(gr.load_run(tmp_path).policy) == score(run.policy)
    steps = gr.vectorize(Churn, 4).rollout(4)
    # A Q policy is greedy without being asked.
    with set_exploration_type(ExplorationType.DETERMINISTIC if algorithm is gr.SAC else None):
        actions = [
            p(steps.clone())["agents", "action"] for p in (run.policy, gr.load_run(tmp_path).policy)
        ]
    assert torch.equal(*actions)


@pytest.mark.parametrize("limit", [{"frames": 16}, {"seconds": 1e-9}])
def test_a_run_that_ends_within_the_warmup_is_an_error(limit):
    with pytest.raises(ValueError, match=f"Nothing is learned in 16 frames.* raise {min(limit)}"):
        gr.train(puzzles.PickNode, gr.DQN(frames_per_batch=16), validations=0, **limit)
