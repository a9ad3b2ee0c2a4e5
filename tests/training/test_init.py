"""Starting a run from stored weights."""

import shutil
from functools import partial

import pytest
import torch
from torch_geometric.nn import MaxAggregation
from torchrl.data import Bounded, Categorical

import graphrl as gr
from graphrl.policy.scaling import is_statistics
from graphrl.tasks import Swarm
from tests import puzzles
from tests.formats import cases
from tests.formats.test_frozen_networks import V1, assert_plays_as_recorded
from tests.support import PLAIN, Scripted, randomize
from tests.training.test_normalize import Everywhere, Meters, Own, Paid
from tests.training.test_steering import Scored, scripted_run

REPLAY = {"frames_per_batch": 16, "warmup_frames": 0, "updates": 2, "minibatch_size": 8}
PPO = partial(gr.PPO, frames_per_batch=16, epochs=1)
ENCODER = {"hidden": 8, "depth": 1}
VOLTS = partial(Everywhere, 10, 230)


def train(env, algorithm, **options):
    return gr.train(env, algorithm, **{"frames": 16, "num_envs": 2, "validations": 0} | options)


def weights(run, leaving_out=("moments", "shift", "scale", "terms.0.2", "target", "reward_s")):
    """Without what moves even at a learning rate of 0."""
    own = run.learner_weights.items()
    return {name: value for name, value in own if not any(part in name for part in leaving_out)}


@pytest.mark.parametrize(
    "algorithm",
    [partial(PPO, memory=True, shared_critic=False), partial(gr.SAC, **REPLAY)],
    ids=["ppo", "sac"],
)
def test_a_run_brings_its_policy_scaling_and_critic_and_a_policy_no_critic(algorithm, tmp_path):
    first = train(VOLTS, algorithm(lr=0.05), frames=32, encoder=ENCODER, out=tmp_path / "a")
    gr.save_run(tmp_path / "saved", first.policy, VOLTS)
    loaded = gr.load_run(tmp_path / "a")
    for init in (first, loaded, tmp_path / "a", str(tmp_path / "a")):
        run = train(VOLTS, algorithm(lr=0), init=init, seed=1)
        torch.testing.assert_close(weights(run), weights(first), rtol=0, atol=0)
        assert (run.config["init"], run.frames) == (str(tmp_path / "a"), 16)
    for init in (loaded.policy, [first.policy], tmp_path / "saved"):
        run = train(VOLTS, algorithm(lr=0), init=init, seed=1)
        torch.testing.assert_close(run.policy.state_dict(), first.policy.state_dict())
        theirs = weights(first)
        differ = [name for name, own in weights(run).items() if not own.equal(theirs[name])]
        assert differ
        assert not any(map(is_statistics, differ))  # the new critic scales alike


def test_fine_tuning_starts_well_and_leaves_the_source_alone():
    algorithm = gr.PPO(frames_per_batch=64, minibatch_size=64, lr=1e-2)
    env, settings = partial(Meters, times=1e6), {"num_envs": 16, "encoder": ENCODER}
    first = train(env, algorithm, frames=640, **settings)
    before = {name: own.clone() for name, own in first.policy.state_dict().items()}
    cold, warm = (train(env, algorithm, init=init, **settings) for init in (None, first))
    assert cold.metrics["train/return"][0][1] < 0.5 < warm.metrics["train/return"][0][1]
    torch.testing.assert_close(first.policy.state_dict(), before)


def test_features_with_another_offset_are_scaled_anew():
    algorithm = gr.PPO(frames_per_batch=64, minibatch_size=64, lr=1e-2)
    first = train(partial(Meters, plus=230), algorithm, frames=512, num_envs=16, encoder=ENCODER)
    lower = partial(Meters, plus=110)
    with pytest.warns(UserWarning, match="'x' has values far from those that init"):
        tuned = train(lower, PPO(lr=0), frames=64, init=first, encoder={"hidden": 8})
    assert gr.evaluate(tuned.policy, lower).mean_return > 0.9
    env = lower()
    env.reset()
    with pytest.warns(UserWarning, match="'x' has the value 1[01].*unlike any"):
        gr.Controller(first.policy)(env.observe())


def test_a_folder_gives_its_best_policy_and_not_its_last(tmp_path):
    first = scripted_run(out=tmp_path)
    assert first.frames == 16
    again = train(Scored, PPO(lr=0), init=tmp_path)
    torch.testing.assert_close(again.policy.state_dict(), first.policy.state_dict())


def test_a_target_network_starts_as_the_given_one_and_exploration_starts_anew():
    env = puzzles.PickNode()
    q = randomize(gr.GraphQ(env, encoder=gr.GraphEncoder(env.observation_spec["graph"], **ENCODER)))
    run = train(puzzles.PickNode, gr.DQN(**REPLAY, lr=0), init=q)
    (target,) = [
        own
        for name, own in run.learner_weights.items()
        if "target" in name and name.endswith("base.weight")
    ]
    torch.testing.assert_close(target, q.network.base.weight)
    assert run.config["normalize"] is False


def test_another_algorithm_takes_the_policy_and_larger_teams_fit():
    first = train(partial(Swarm, robots=2), gr.SAC(**REPLAY), encoder=ENCODER)
    run = train(partial(Swarm, robots=5), PPO(lr=0), init=first)
    torch.testing.assert_close(run.policy.state_dict(), first.policy.state_dict())


@pytest.mark.parametrize("name", ["fleet_ppo", "gatv2", "half_open_sac"])
def test_a_run_of_the_first_release_keeps_its_actions(name):
    env, algorithm, _ = cases.RUNS[name]
    frozen = V1 / "runs" / name
    run = train(env, type(algorithm)(**vars(algorithm) | {"lr": 0}), init=frozen)
    assert_plays_as_recorded(run.policy, env, frozen / "greedy.safetensors")


def test_a_warm_started_run_resumes_without_its_source(tmp_path):
    train(VOLTS, PPO(), encoder=ENCODER, out=tmp_path / "a", normalize=False)
    tune = partial(train, VOLTS, PPO(), init=tmp_path / "a", out=tmp_path / "b", resume=True)
    tune()
    shutil.rmtree(tmp_path / "a")
    run = tune(frames=32)
    assert (run.frames, run.config["init"]) == (32, str(tmp_path / "a"))


def scripted(spec=PLAIN, action=None):
    names = set(spec.keys()) - {"edge_index"}
    graph = {name: torch.ones(1, spec[name].shape[-1]) for name in names} | {"edge_index": []}
    return partial(
        Scripted, [gr.Observation(graph)] * 2, None, spec, action=action or Categorical(2)
    )


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({"x": 1}, {"x": 2}, r"the node field 'x' is float\[1\] there, and float\[2\] in this env"),
        ({"x": 1}, {"y": 1}, "the node field 'x' is .* and missing in this env"),
        ({"x": 1}, {"x": 1, "y": 1}, "the node field 'y' is missing there"),
        ({"x": 1, "y": 1}, {"y": 1, "x": 1}, "the order is the node field 'x' first there"),
    ],
)
def test_weights_for_other_fields_are_refused_by_name(theirs, ours, message):
    policy = gr.GraphActor(scripted(gr.GraphSpec(theirs))())
    with pytest.raises(ValueError, match=message):
        train(scripted(gr.GraphSpec(ours)), PPO(), init=policy)


def test_other_bounds_fit_and_another_action_does_not():
    policy = gr.GraphActor(scripted()())
    train(scripted(gr.GraphSpec({"x": Bounded(0, 9, (1,))})), PPO(), init=policy)
    with pytest.raises(ValueError, match=r"the action of the agent is .*n=2.* there, and .*n=3"):
        train(scripted(action=Categorical(3)), PPO(), init=policy)


def test_other_networks_are_refused_with_what_differs(tmp_path):
    first = train(VOLTS, PPO(), encoder=ENCODER, out=tmp_path / "a")
    for init in (first, tmp_path / "a"):
        for algorithm, options, message in [
            (PPO(), {"encoder": {"depth": 3}}, "encoder.depth is 1 there, and 3 here"),
            (PPO(), {"encoder": ENCODER | {"conv": "gcn"}}, "encoder.conv is balanced there"),
            (PPO(memory=True), {}, "this algorithm has memory, and init does not"),
            (gr.DQN(**REPLAY), {}, "has a policy of action values"),
            (PPO(pooling="sum"), {}, "For a new critic, pass the run's policy"),
            (PPO(), {"normalize": False}, "Leave normalize out"),
            (PPO(), {"readout": lambda width: MaxAggregation()}, "readout"),
        ]:
            with pytest.raises(ValueError, match=message):
                train(VOLTS, algorithm, init=init, out=tmp_path / "b", **options)
    assert not (tmp_path / "b").exists()
    with pytest.raises(FileNotFoundError, match="not a run folder"):
        train(VOLTS, PPO(), init=tmp_path)
    with pytest.raises(TypeError, match="init must be a run"):
        train(VOLTS, PPO(), init=first.policy.state_dict())


def test_a_users_encoder_is_passed_again_and_keeps_its_scaling(tmp_path):
    first = train(VOLTS, PPO(), encoder=Own, out=tmp_path)
    for init in (first.policy, tmp_path):
        with pytest.raises(ValueError, match="Pass the same encoder= to train"):
            train(VOLTS, PPO(), init=init)
        policy = train(VOLTS, PPO(), init=init, encoder=Own).policy
        assert policy.network.trunk.encoder_scaler.is_scaled(("x",))


def test_groups_with_an_encoder_each_do_not_fit_a_shared_one():
    first = train(puzzles.Doors, PPO(shared_groups=False), encoder=ENCODER)
    with pytest.raises(ValueError, match="shared_groups"):
        train(puzzles.Doors, PPO(), init=first.policy)


def test_the_exploration_and_the_scale_of_rewards_are_the_new_runs():
    first = train(partial(Paid, 1e6, False), gr.DQN(**REPLAY), encoder=ENCODER)
    algorithm = gr.DQN(**REPLAY, eps_init=0.7)
    warm = train(partial(Paid, 1.0, False), algorithm, frames=8, init=first).learner_weights
    assert warm["explorer.epsilon"] == pytest.approx(0.7)
    assert warm["reward_scales.0.largest"] < 10


def test_raw_weights_keep_large_features_raw():
    state = train(VOLTS, PPO(), init=gr.GraphActor(VOLTS())).policy.state_dict()
    assert not any(state[name].any() for name in filter(is_statistics, state))
