"""Features and rewards in any units."""

import copy
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch_geometric.nn import GCNConv, GraphConv
from torchrl.data import Bounded, Categorical, Unbounded

import graphrl as gr
from graphrl.algorithms.off_policy import RewardScale
from graphrl.policy.scaling import (
    MODE,
    ROWS,
    attribute_name,
    is_statistics,
    scale,
    summary_of,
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
        lengths = self.draw(2 * n) - self.plus  # an offset would change the shortest paths
        graph |= {"edge_index": np.hstack([puzzles.ring(n)] * 2), "w": lengths}
        features = {agent: self.draw(1) for agent in self.agents}
        return gr.Observation(graph, {agent: agent for agent in self.agents}, features=features)

    def act(self, action):
        return gr.Outcome(1.0 if self.team else {agent: agent + 1.0 for agent in action})


def statistics(policy, *key):
    found = [
        own for name, own in policy.state_dict().items() if name.endswith(attribute_name(*key))
    ]
    assert all(torch.equal(own[:MODE], found[0][:MODE]) for own in found)
    return found[0][:MODE]


def test_statistics_and_scaled_values_as_worked_out_on_paper():
    first = updated(torch.zeros(ROWS, 2), summary_of(torch.tensor([[1.0, 7], [3, 7]])))
    assert first.tolist() == [[2, 2], [2, 7], [1, 0], [1, 0], [0, 0], [1, 7], [3, 7]]
    found = scale(torch.tensor([[0.0, 7], [2 + 4 + math.e, 9e9]]), first[1], first[3])
    torch.testing.assert_close(found, torch.tensor([[-2.0, 0], [6, 0]]))
    # 1, 3, 9 and 11 have the mean 6 and the variance 17. 7, 7, 9 and 9 have 8 and 1.
    second = updated(first, summary_of(torch.tensor([[9.0, 9], [11, 9]])))
    expected = [[4, 4], [6, 8], [17**0.5, 1], [17**-0.5, 0.1], [0, 0], [1, 7], [11, 9]]
    torch.testing.assert_close(second, torch.tensor(expected))
    same = updated(second, summary_of(torch.zeros(0, 2)))
    assert torch.equal(same[:3], second[:3])
    assert torch.equal(same[MODE:], second[MODE:])


@pytest.mark.parametrize("copies", [1, 500])  # of which many are sampled
@pytest.mark.parametrize(
    ("real", "outliers"),
    [
        (range(100), [1e9]),
        (range(90), [9999] * 10),
        (range(60), [-1e9] * 40),
        ([0] * 97 + [400, 500, 900], []),
        ([0] * 99 + [1e6], []),
        ([0] * 87 + [4, 5, 9], [1e9] * 10),
    ],
)
def test_outliers_count_only_in_the_range_and_rare_values_are_none(real, outliers, copies):
    values = [*real, *outliers]
    found = summary_of(torch.tensor(values * copies, dtype=torch.float32)).tolist()
    expected = [len(real) * copies, np.mean(real), np.std(real), min(values), max(values)]
    assert found == pytest.approx(expected)


class Waiting(gr.GraphEnv):
    """Pick the job that came first. The time of a ``lost`` one is not known."""

    def __init__(self, dtype=torch.float32, now=0, lost=0.0):
        spec = gr.GraphSpec({"since": Unbounded((1,), dtype=dtype), "size": 1})
        super().__init__(spec, action=gr.SelectNode())
        self.now, self.lost = now, lost

    def new_episode(self, instance=None):
        self.since = self.now + self.rng.permutation(5) * 10
        self.since[self.rng.random(5) < self.lost] = 10**9
        self.since = self.since if instance is None else np.array(instance)

    def observe(self):
        return gr.Observation({"since": self.since, "size": self.rng.random(5), "edge_index": []})

    def act(self, action):
        return gr.Outcome(float(self.since[action] == self.since.min()), terminated=True)


@pytest.mark.filterwarnings("error:The field")
@pytest.mark.parametrize("options", [{"lost": 0.1}, {"dtype": torch.int64, "now": 17 * 10**11}])
def test_stand_ins_and_integer_timestamps_are_learned(options):
    assert puzzles.score(partial(Waiting, **options), ALGORITHMS["ppo"], 768, num_envs=16) > 0.9


def test_only_values_that_float32_would_round_to_nothing_are_refused():
    with pytest.raises(ValueError, match=r"'since'.*Unbounded\(\(1,\), dtype=torch.float64\)"):
        Waiting(now=1.7e9).reset()
    close_by_chance, far_apart = [1e9, 1e9 + 1, 1e9, 1e9, 1e9], 1e9 * np.arange(1, 6)
    for since in (close_by_chance, far_apart, 1 + np.arange(5) * 1e-9):
        assert gr.evaluate(gr.RandomPolicy(Waiting()), Waiting, instances=[since]).returns


@pytest.mark.filterwarnings("error:The field")
def test_every_way_to_play_names_a_field_that_is_unlike_training():
    settings = TINY | {"frames": 16, "validations": 1, "validation_episodes": 2}
    policy = gr.train(Waiting, PPO(), validation=partial(Waiting, now=9000), **settings).policy
    control, graph = gr.Controller(policy), {"size": [0.5] * 5, "edge_index": []}
    control(graph | {"since": [0, 10, 20, 30, 55]})
    far = [-5000, 0, 0, 0, 5000]
    for play in (
        lambda: control(graph | {"since": far}),
        lambda: gr.evaluate(policy, Waiting, instances=[far]),
        lambda: gr.solve(policy, Waiting, far),
    ):
        with pytest.warns(UserWarning, match="'since' has the value -5000") as found:
            play()
        assert len(found) == 1
    control(graph | {"since": far})  # it has said so

    quiet = partial(Meters, noisy_from=10**6)
    policy = gr.train(quiet, PPO(), frames=16, **TINY).policy
    gr.evaluate(policy, quiet, episodes=2)
    with pytest.warns(UserWarning, match="'x' has the value"):
        gr.evaluate(policy, Meters, episodes=2)


@pytest.mark.parametrize("times", [2**-10, 2**3])
def test_a_warm_start_in_other_units_acts_as_in_the_old_ones(times):
    first = gr.train(Everywhere, PPO(lr=0.05), frames=16, **TINY).policy
    env = partial(Everywhere, times)
    with pytest.warns(UserWarning, match="scaled anew") as found:
        second = gr.train(env, PPO(lr=0), frames=16, init=first, **TINY).policy
    assert not any("derived" in str(warning.message) for warning in found)
    old, new = Everywhere(), env()
    old.set_seed(0), new.set_seed(0)
    expected = first.get_dist(old.reset()).logits
    torch.testing.assert_close(second.get_dist(new.reset()).logits, expected, atol=1e-3, rtol=0)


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
    for name in (name for name in plain if not name.startswith(("seconds", "time/"))):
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
        self.seen = data
        return self.conv(data.x, data.edge_index)


def test_a_users_encoder_gets_scaled_values_and_weights_that_keep_their_ratios(tmp_path):
    env = partial(Everywhere, 1, 230)
    gr.train(env, PPO(), out=tmp_path, **TINY | {"encoder": Own, "frames": 16})
    loaded, step = gr.load_run(tmp_path, encoder=Own).policy, env().reset()
    loaded(step)
    seen = loaded.network.trunk.encoder.seen
    assert seen.x.abs().max() < 3
    _, mean, deviation, _ = statistics(loaded, "graph", "w")
    torch.testing.assert_close(seen.w, step["graph", "w"] / (mean + deviation))


def test_normalize_false_leaves_a_users_encoder_the_raw_values():
    settings, env = TINY | {"encoder": Own, "frames": 16}, partial(Everywhere, 1e3)
    policy = gr.train(env, PPO(), normalize=False, **settings).policy
    state, step = policy.state_dict(), policy(env().reset())
    assert not any(state[name].any() for name in filter(is_statistics, state))
    assert torch.equal(policy.network.trunk.encoder.seen.x, step["graph", "x"])


class Cameras(puzzles.PickNode):
    def __init__(self):
        nodes = {"image": Unbounded((2, 2)), "count": Unbounded((1,), dtype=torch.int64)}
        nodes["id"] = Bounded(0, 9, (1,), dtype=torch.int64)
        gr.GraphEnv.__init__(self, gr.GraphSpec(nodes), action=self.action)

    def observe(self):
        images = np.tile([[0, 100], [200, 400]], (len(self.x), 1, 1))
        graph = {"image": images, "count": self.x * 5000, "id": (self.x > 0) * 9, "edge_index": []}
        return gr.Observation(graph)


class Noting(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()

    def forward(self, values):
        self.seen = values
        return values.flatten(1).float()


def test_a_fields_module_gets_an_image_in_one_unit_and_raw_integers():
    encoder = TINY["encoder"] | {"fields": dict.fromkeys(["image", "count", "id"], Noting)}
    policy = gr.train(Cameras, PPO(), frames=16, **TINY | {"encoder": encoder}).policy
    policy(Cameras().reset())
    image, count, ids = (net.seen for net in policy.network.trunk.encoder.fields.networks)
    assert image[0].tolist() == [[0, 0.25], [0.5, 1]]
    assert (count.dtype, count.max()) == (torch.int64, 5000)
    assert (ids.dtype, ids.max()) == (torch.int64, 9)


def test_a_users_encoder_may_hold_ours_and_read_counts():
    def wrapped(spec):
        return torch.nn.Sequential(gr.GraphEncoder(spec, **TINY["encoder"]))

    env = partial(Waiting, torch.int64, 1000)
    policy = gr.train(env, PPO(), frames=16, **TINY | {"encoder": wrapped}).policy
    assert policy.network.trunk.encoder_scaler.statistics(("since",))[1] == 1020


def test_twin_critics_and_their_targets_get_the_statistics():
    env, settings = partial(Everywhere, continuous=True), TINY | {"encoder": Own}
    learned = gr.train(env, gr.SAC(**QUICK_REPLAY), frames=32, **settings).learner_weights
    names = [name for name in learned if name.endswith("trunk.fields.scaler.graph/clock")]
    assert [learned[name][0].item() for name in names] == [32] * 4  # with their targets


class WeightedSum(GCNConv):
    def __init__(self, inputs, outputs, edge_dim):
        super().__init__(inputs, outputs)

    def forward(self, x, edge_index, edge_attr):
        self.lightest = float(edge_attr[:, 0].min())
        return super().forward(x, edge_index, edge_attr[:, 0].abs())


@dataclass(frozen=True, kw_only=True)
class Taught(Watcher):
    def make_learner(self, networks, actors):
        learner = Watching(self, actors)
        learner.teacher = Taught.teacher
        return learner


def test_a_users_layer_gets_positive_weights_and_trained_networks_keep_their_inputs():
    run = gr.train(Everywhere, PPO(), frames=16, **TINY | {"encoder": {"conv": WeightedSum}})
    assert statistics(run.policy, "graph", "x").any()
    run.policy(Everywhere().reset())
    assert 0 < run.policy.network.trunk.encoder.convs[0]["0"].conv.lightest < 1

    Taught.teacher = gr.train(Everywhere, PPO(), frames=16, **TINY).policy
    encoder = copy.deepcopy(Taught.teacher.network.trunk.encoder)
    for trained, options in [
        (Taught.teacher, {"init": Taught.teacher}),
        (Taught.teacher, {"normalize": False}),
        (encoder, {"encoder": lambda spec: encoder}),
    ]:
        before = copy.deepcopy(trained.state_dict())
        gr.train(partial(Everywhere, 5), Taught(), frames=32, **TINY | options)
        torch.testing.assert_close(trained.state_dict(), before)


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
