"""Features and rewards in any units."""

import copy
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch_geometric.nn import GCNConv, GraphConv
from torchrl.data import Categorical, Unbounded

import graphrl as gr
from graphrl.algorithms.off_policy import RewardScale
from graphrl.policy.scaling import (
    IS_SCALED,
    attribute_name,
    is_statistics,
    moments_of,
    scale,
    updated,
)
from tests import puzzles
from tests.support import Churn, starting_workers_by

REPLAY = {"frames_per_batch": 64, "warmup_frames": 64, "updates": 4, "lr": 5e-3}
ALGORITHMS = {
    "ppo": gr.PPO(frames_per_batch=64, minibatch_size=64, lr=1e-2),
    "dqn": gr.DQN(**REPLAY),
    "sac": gr.SAC(**REPLAY),
}
SMALL = {"encoder": {"hidden": 16, "depth": 1}, "validations": 0}
TINY = {"encoder": {"hidden": 8, "depth": 1}, "validations": 0, "num_envs": 2}
PPO = partial(gr.PPO, frames_per_batch=16, minibatch_size=16, epochs=1)
QUICK_REPLAY = {"frames_per_batch": 16, "warmup_frames": 0, "updates": 2, "minibatch_size": 8}


class Meters(puzzles.PickNode):
    """The mark in other units, beside a constant and a column that is noise from some episode."""

    def __init__(self, times=1.0, plus=0.0, noisy_from=0):
        gr.GraphEnv.__init__(self, gr.GraphSpec(nodes={"x": 3}), action=self.action)
        self.times, self.plus, self.quiet = times, plus, noisy_from

    def new_episode(self):
        super().new_episode()
        self.quiet -= 1

    def observe(self):
        count = len(self.x)
        noise = self.rng.uniform(0, 1000, count) * (self.quiet < 0)
        x = np.column_stack([self.x * self.times + self.plus, np.full(count, 230), noise])
        return gr.Observation({"x": x, "edge_index": puzzles.ring(count)})


class Everywhere(gr.GraphEnv):
    """A float of each role, in some unit. The agents are 1 to 3 in 5 slots."""

    def __init__(self, times=1.0, plus=0.0, continuous=False, team=False):
        spec = gr.GraphSpec({"x": 2, "kind": Categorical(3)}, {"w": 1}, {"clock": 1})
        action = Unbounded((1,)) if continuous else gr.SelectEdge()
        agents = gr.Agents(action, 5, observation=1, reward="team" if team else "individual")
        super().__init__(spec, agents=agents, max_steps=3)
        self.times, self.plus, self.team = times, plus, team

    def new_episode(self):
        self.agents = range(self.rng.integers(1, 4))

    def draw(self, *shape):
        return self.rng.integers(1, 9, shape) * self.times + self.plus

    def observe(self):
        n = self.rng.integers(3, 6)
        graph = {"x": self.draw(n, 2), "kind": np.arange(n) % 3, "clock": self.draw(1)}
        graph |= {"edge_index": np.hstack([puzzles.ring(n)] * 2), "w": self.draw(2 * n)}
        features = {agent: self.draw(1) for agent in self.agents}
        return gr.Observation(graph, {agent: agent for agent in self.agents}, features=features)

    def act(self, action):
        return gr.Outcome(1.0 if self.team else {agent: agent + 1.0 for agent in action})


def statistics(policy, *key):
    found = [
        own for name, own in policy.state_dict().items() if name.endswith(attribute_name(*key))
    ]
    assert all(torch.equal(own, found[0]) for own in found)
    return found[0][:IS_SCALED]


def test_statistics_and_scaled_values_as_worked_out_on_paper():
    first = updated(torch.zeros(5, 2), moments_of(torch.tensor([[1.0, 7], [3, 7]])))
    assert first.tolist() == [[2, 2], [2, 7], [1, 0], [1, 0], [0, 0]]
    found = scale(torch.tensor([[0.0, 7], [2 + 4 + math.e, 9e9]]), first)
    torch.testing.assert_close(found, torch.tensor([[-2.0, 0], [6, 0]]))
    # 1, 3, 9 and 11 have the mean 6 and the variance 17. 7, 7, 9 and 9 have 8 and 1.
    second = updated(first, moments_of(torch.tensor([[9.0, 9], [11, 9]])))
    expected = torch.tensor([[4, 4], [6, 8], [17**0.5, 1], [17**-0.5, 0.1], [0, 0]])
    torch.testing.assert_close(second, expected)
    assert torch.equal(updated(second, moments_of(torch.zeros(0, 2)))[:3], second[:3])


@pytest.mark.parametrize(
    ("name", "units"), [("ppo", {"plus": 1e3}), ("dqn", {"times": 1e6}), ("sac", {"plus": 1e3})]
)
def test_an_env_is_learned_in_any_units(name, units):
    assert puzzles.score(partial(Meters, **units), ALGORITHMS[name], 512, num_envs=16) > 0.95


def test_that_env_is_not_learned_from_raw_values():
    assert puzzles.score(Meters, ALGORITHMS["ppo"], 512, num_envs=16, normalize=False) < 0.6


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_column_that_first_varies_late_costs_nothing(name):
    scores = []

    def score_with_noise(frames, metrics, policy):
        if frames > 640:
            scores.append(gr.evaluate(policy, Meters, episodes=32).mean_return)

    env = partial(Meters, noisy_from=4 * 12)
    run = gr.train(env, ALGORITHMS[name], frames=1024, callback=score_with_noise, **SMALL)
    assert statistics(run.policy, "graph", "x")[3].tolist()[1:] > [0, 0]
    assert min(scores) > 0.9


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (PPO(memory=True, shared_critic=False), {}),
        (gr.DQN(**QUICK_REPLAY), {}),
        (gr.QMIX(**QUICK_REPLAY), {"team": True}),
        (gr.SAC(**QUICK_REPLAY), {}),
        (gr.SAC(**QUICK_REPLAY), {"continuous": True}),
    ],
)
def test_every_network_learns_the_same_whatever_the_units_of_each_field(algorithm, options):
    plain, other = (
        gr.train(partial(Everywhere, *units, **options), algorithm, frames=48, **TINY).metrics
        for units in ((1, 0), (2.0**20, 2.0**24))
    )
    for name in plain.keys() - {"seconds"}:
        np.testing.assert_allclose(other[name], plain[name], rtol=2e-2, atol=1e-4, err_msg=name)


@dataclass(frozen=True, kw_only=True)
class Watcher(gr.Algorithm):
    action_kinds = ("selection",)
    frames_per_batch: int = 16
    batches = []

    def make_learner(self, networks, actors):
        return Watching(self, actors)


class Watching(gr.Learner):
    def update(self, batch, progress):
        Watcher.batches.append(batch.clone())
        log_prob = self.policy.get_dist(batch).log_prob(batch["agents", "action"])
        self.report(drift=(log_prob - batch["agents", "action_log_prob"]).abs().max())


@pytest.mark.parametrize("workers", [0, 2])
def test_statistics_count_the_real_rows_and_stay_fixed_for_a_batch(workers):
    Watcher.batches.clear()
    seen = []

    def note(frames, metrics, policy):
        assert metrics["train/drift"] < 1e-5  # so PPO's first ratio is 1
        seen.append(copy.deepcopy(policy))

    with starting_workers_by("fork"):
        env = partial(Everywhere, 10, 1000)
        gr.train(env, Watcher(), frames=32, callback=note, workers=workers, **TINY)
    batch = Watcher.batches[0]
    for key, rows in {
        ("graph", "x"): batch["graph", "x"].concat(),
        ("graph", "w"): batch["graph", "w"].concat(),
        ("graph", "clock"): batch["graph", "clock"].reshape(-1, 1),
        ("agents", "observation"): batch["agents", "observation"][batch["agents", "mask"]],
    }.items():
        before, after = (statistics(policy, *key).double() for policy in seen)
        assert (after[0] - before[0]).unique().tolist() == [len(rows)]
        added = after[0] * after[1] - before[0] * before[1]
        torch.testing.assert_close(added, rows.double().sum(0), rtol=1e-5, atol=0)


def test_the_first_ratio_of_ppo_is_one():
    algorithm = PPO(lr=0.1, memory=True)
    run = gr.train(partial(Everywhere, 1e6), algorithm, frames=64, **TINY)
    assert [own for _, own in run.metrics["train/agents/kl_approx"]] == pytest.approx(
        [0] * 4, abs=1e-6
    )


class Own(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.conv = GraphConv(2, 8)

    def forward(self, data):
        self.largest = float(data.x.max())
        return self.conv(data.x, data.edge_index)


def test_a_users_encoder_gets_raw_values_and_a_warning_unless_they_ask(tmp_path):
    env, settings = partial(Everywhere, 1, 230), TINY | {"encoder": Own, "frames": 16}
    with pytest.warns(UserWarning, match=r"has values of about 2.\de\+02.*normalize=True") as found:
        raw = gr.train(env, PPO(), **settings).policy
    assert "'x'" in str(found[0].message)
    assert raw.network.trunk.encoder.largest > 230
    assert statistics(raw, "agents", "observation")[1] > 230  # our own layers still scale
    gr.train(env, PPO(), normalize=True, out=tmp_path, **settings)
    loaded = gr.load_run(tmp_path, encoder=Own).policy
    loaded(env().reset())
    assert loaded.network.trunk.encoder.largest < 3


@pytest.mark.filterwarnings("error:The field")
def test_normalize_false_and_values_near_one_cause_no_warning():
    settings = TINY | {"encoder": Own, "frames": 16}
    gr.train(Everywhere, PPO(), **settings)
    run = gr.train(partial(Everywhere, 1e3), PPO(), normalize=False, **settings)
    state = run.policy.state_dict()
    assert not any(state[name].any() for name in filter(is_statistics, state))


def test_twin_critics_scale_a_field_that_the_policy_leaves_to_a_users_encoder():
    env, settings = partial(Everywhere, continuous=True), TINY | {"encoder": Own}
    learned = gr.train(env, gr.SAC(**QUICK_REPLAY), frames=32, **settings).learner_weights
    names = [name for name in learned if name.endswith("trunk.fields.scaler.graph/clock")]
    assert [learned[name][0].item() for name in names] == [32] * 4  # with their targets


class WeightedSum(GCNConv):
    def __init__(self, inputs, outputs, edge_dim):
        super().__init__(inputs, outputs)

    def forward(self, x, edge_index, edge_attr):
        return super().forward(x, edge_index, edge_attr[:, 0].abs())


@dataclass(frozen=True, kw_only=True)
class Taught(Watcher):
    def make_learner(self, networks, actors):
        learner = Watching(self, actors)
        learner.teacher = Taught.teacher
        return learner


def test_a_users_layer_and_trained_networks_keep_their_inputs():
    run = gr.train(Everywhere, PPO(), frames=16, **TINY | {"encoder": {"conv": WeightedSum}})
    assert statistics(run.policy, "graph", "x").any()
    assert not run.policy.network.trunk.encoder.fields.scaler.is_scaled(("w",))

    Taught.teacher = gr.train(Everywhere, PPO(), frames=16, **TINY).policy
    raw = gr.GraphEncoder(Everywhere().observation_spec["graph"])
    for trained, options in [
        (Taught.teacher, {"init": Taught.teacher}),
        (Taught.teacher, {"normalize": False}),
        (raw, {"encoder": lambda spec: raw}),
    ]:
        before = copy.deepcopy(trained.state_dict())
        gr.train(partial(Everywhere, 5), Taught(), frames=32, **TINY | options)
        torch.testing.assert_close(trained.state_dict(), before)


class Counts(puzzles.PickNode):
    def __init__(self):
        spec = gr.GraphSpec({"x": Unbounded((1,), dtype=torch.int64)})
        gr.GraphEnv.__init__(self, spec, action=self.action)

    def observe(self):
        return gr.Observation({"x": self.x * 5000, "edge_index": []})


def test_large_integers_get_a_warning():
    with pytest.warns(UserWarning, match="'x' has values of about 5e.03.*Only floats"):
        gr.train(Counts, PPO(), frames=16, **TINY)


def test_the_scaling_goes_wherever_the_weights_go(tmp_path):
    env = partial(Everywhere, 1, 1000.3, continuous=True)
    run = gr.train(env, PPO(lr=0.05), frames=32, out=tmp_path / "run", **TINY)
    step = env().reset()

    def mode(policy):
        return policy.get_dist(step).mode.float()

    bare = gr.GraphActor(
        env(), encoder=gr.GraphEncoder(env().observation_spec["graph"], hidden=8, depth=1)
    )
    unscaled, expected = copy.deepcopy(bare), mode(run.policy)
    bare.load_state_dict(run.policy.state_dict())
    gr.save_run(tmp_path / "saved", run.policy, env)
    for policy in (bare, *(gr.load_run(tmp_path / name).policy for name in ("run", "saved"))):
        torch.testing.assert_close(mode(policy), expected)
    data = gr.GraphBatcher(env().observation_spec)(step).data
    encoded = gr.FlatSteps(step).encoded(run.policy.network.trunk)
    torch.testing.assert_close(bare.network.trunk.encoder(data), encoded["node"])
    torch.testing.assert_close(mode(bare.bfloat16()), expected, atol=0.03, rtol=0.03)
    run.policy.load_state_dict(unscaled.state_dict())
    torch.testing.assert_close(mode(run.policy), mode(unscaled))


def test_a_resumed_run_keeps_its_scaling(tmp_path):
    train = partial(gr.train, Churn, gr.DQN(**QUICK_REPLAY), **TINY)
    before = train(frames=32, out=tmp_path / "on").policy
    same = train(frames=32, out=tmp_path / "on", resume=True).policy
    torch.testing.assert_close(same.state_dict(), before.state_dict())
    later = train(frames=64, out=tmp_path / "on", resume=True).policy
    assert statistics(later, "graph", "x")[0] > statistics(before, "graph", "x")[0]
    with pytest.raises(ValueError, match="normalize=None, so it cannot go on with False"):
        train(frames=80, out=tmp_path / "on", resume=True, normalize=False)
    train(frames=16, out=tmp_path / "off", normalize=False)
    assert train(frames=32, out=tmp_path / "off", resume=True).config["normalize"] is False


def test_rewards_are_divided_by_the_size_of_those_that_are_not_zero():
    scaler = RewardScale()
    scaler.add(torch.zeros(9))
    assert scaler(torch.tensor(2.0)) == 2
    scaler.add(torch.tensor([0.0, 1e30, 0]))
    scaler.add(torch.tensor([-7e30]))
    assert scaler(torch.tensor(14e30)).item() == pytest.approx(2)
    scaler.add(torch.full((48,), 1e30))  # the root mean square of all 50 is now 1.4e30
    assert scaler(torch.tensor(4.2e30)).item() == pytest.approx(1)


class Paid(Everywhere):
    def __init__(self, pay, team):
        super().__init__(team=team)
        self.pay = pay

    def act(self, action):
        by_id = {agent: self.pay * (edge % 3) for agent, edge in action.items()}
        return gr.Outcome(sum(by_id.values()) if self.team else by_id)


@pytest.mark.parametrize("kind", [partial(gr.DQN, prioritized=True), gr.VDN, gr.QMIX, gr.SAC])
def test_off_policy_learning_is_the_same_for_rewards_of_any_size(kind):
    plain, *others = (
        gr.train(partial(Paid, pay, kind is gr.QMIX), kind(**QUICK_REPLAY), frames=48, **TINY)
        for pay in (1.0, 2.0**20, 2.0**-20)
    )
    for other in others:
        torch.testing.assert_close(other.policy.state_dict(), plain.policy.state_dict())
