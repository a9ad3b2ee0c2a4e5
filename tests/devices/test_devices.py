"""These run on CUDA where there is a GPU, and else on a simulated device."""

import copy
import dataclasses
from contextlib import nullcontext
from functools import partial

import networkx as nx
import pytest
import torch
from hypothesis import given
from torch.nn.utils import clip_grad
from torch_geometric.nn import GCN, GraphConv, MaxAggregation
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer, Unbounded
from torchrl.envs import InitTracker, StepCounter

import graphrl as gr
from examples.a2c import A2C
from examples.custom_parts import BetaHead, Sprayers
from graphrl.ragged.tensor import store_and_index
from graphrl.tasks import (
    TSP,
    FlexibleJobShop,
    JobShop,
    MaxCut,
    ParallelMaxCut,
    Routing,
    Swarm,
    VertexCover,
    cover_expert,
)
from tests import puzzles, users_envs
from tests.devices.simulated import as_second_gpu, without_float64
from tests.formats.envs import EveryPart, Fleet
from tests.policy.towns import WORLD, Drivers
from tests.support import RICH, Churn, Scripted, as_lists, randomize, sizes, transitions

TASKS = [
    partial(VertexCover, nodes=12),
    partial(JobShop, jobs=3, machines=3),
    partial(MaxCut, nodes=8, static=True),
    partial(ParallelMaxCut, nodes=8),
    partial(TSP, cities=8),
    partial(FlexibleJobShop, jobs=2, machines=3),
]
REPLAY = {"frames_per_batch": 16, "warmup_frames": 0, "updates": 1, "minibatch_size": 8}
PPO = partial(gr.PPO, frames_per_batch=16, epochs=1)
TINY = {"num_envs": 2, "encoder": {"hidden": 8, "depth": 1}, "validation_episodes": 2}


def test_the_device_refuses_to_mix_with_the_cpu(device):
    moved = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        moved + torch.ones(2)
    with pytest.raises(TypeError, match="convert"):
        moved.numpy()


def test_packing_batching_and_replay_stay_on_the_device(device):
    batcher, steps = gr.GraphBatcher(RICH), transitions([3, 0, 5, 3])
    buffer = ReplayBuffer(storage=gr.GraphStorage(4, device=device), batch_size=3)
    for _ in range(5):
        buffer.extend(batcher.pack(steps.to(device)))
    assert as_lists(buffer[:]) == as_lists(steps)
    assert batcher(buffer.sample()).data.edge_index.device == device
    assert torch.equal(batcher(buffer[:]).data.parent.cpu(), batcher(steps).data.parent)


@given(counts=sizes)
def test_the_gpus_way_to_find_equal_elements_agrees_with_the_cpus(device, counts):
    store, _ = store_and_index(
        gr.Ragged.from_list([torch.randint(2, (2, n)) for n in counts * 3], 1)
    )
    moved = type(store)(store.values.to(device), store.offsets.to(device), 1)
    assert moved.first_copies().tolist() == store.first_copies().tolist()


def test_the_gpus_way_finds_the_twin_of_each_small_edge_list(device):
    lists = torch.cartesian_prod(*[torch.arange(3)] * 6).view(-1, 2, 3).to(device)
    store, _ = store_and_index(gr.Ragged.from_list([*lists, *lists], 1))
    assert store.first_copies().tolist() == [*range(len(lists))] * 2


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("moved_later", [False, True])
def test_a_task_and_a_policy_give_what_they_give_on_the_cpu(device, task, moved_later):
    env = task(num_envs=2).to(device) if moved_later else task(num_envs=2, device=device)
    actor = randomize(gr.GraphActor(env))
    env.set_seed(0)
    steps = env.rollout(3, copy.deepcopy(actor).to(device))
    assert {leaf.device for leaf in steps.values(True, True)} == {device}
    expected = actor.get_dist(steps.cpu()).log_prob(steps["action"].cpu())
    torch.testing.assert_close(steps["action_log_prob"].cpu(), expected, atol=1e-3, rtol=1e-3)

    on_cpu, actions = task(num_envs=2), iter(steps["action"].cpu().unbind(1))
    on_cpu.set_seed(0)
    replayed = on_cpu.rollout(3, lambda step: step.set("action", next(actions)), trust_policy=True)
    torch.testing.assert_close(steps["next", "reward"].cpu(), replayed["next", "reward"])


@pytest.mark.parametrize("env", [TASKS[0], Swarm, EveryPart, users_envs.GraphTensors])
def test_a_stock_collector_takes_a_device(device, env):
    env = gr.vectorize(env, 2)
    actor = randomize(gr.GraphActor(env))
    options = {"frames_per_batch": 12, "total_frames": 12, "auto_register_policy_transforms": False}
    (batch,) = Collector(env, copy.deepcopy(actor).to(device), device=device, **options)
    (key,), (action,) = actor.log_prob_keys, actor.dist_sample_keys
    assert batch[key].device == device
    expected = actor.get_dist(batch.cpu()).log_prob(batch.cpu()[action])
    torch.testing.assert_close(batch[key].cpu(), expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("make_env", [EveryPart, Fleet, Churn])
def test_a_policy_on_the_device_acts_in_an_env_on_the_cpu(device, make_env):
    env = gr.vectorize(make_env, 2).append_transform(InitTracker())
    actor = randomize(gr.GraphActor(env, memory=True))
    moved = copy.deepcopy(actor).to(device)
    steps = env.rollout(3, moved, break_when_any_done=False)
    assert {leaf.device.type for leaf in steps.values(True, True)} == {"cpu"}
    action = steps[actor.dist_sample_keys[0]]
    log_probs = (side.get_dist(steps).log_prob(action) for side in (actor, moved))
    torch.testing.assert_close(*log_probs, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("whole", ["mean", "attention"])
def test_all_derived_features_are_those_of_the_cpu_without_float64(device, whole):
    env = gr.vectorize(partial(Drivers, 6, 3), 2)
    actor = randomize(gr.GraphActor(env, encoder=gr.GraphEncoder(WORLD, hidden=8, whole=whole)))
    steps, moved = env.rollout(2, actor), copy.deepcopy(actor).to(device)
    with without_float64():
        found = moved.get_dist(steps).log_prob(steps["agents", "action"])
        found.sum().backward()
    torch.testing.assert_close(found, steps["agents", "action_log_prob"], atol=1e-3, rtol=1e-3)


def test_the_routing_baseline_acts_as_on_the_cpu(device):
    env = Routing(routers=6)
    state = env.reset()
    expected = env.baseline(state.clone())["agents", "action"]
    assert torch.equal(env.baseline(state.to(device))["agents", "action"].cpu(), expected)


class Pixels(torch.nn.Module):  # the simulated device has no cuDNN, so no convolution
    def __init__(self, spec):
        super().__init__()
        self.layer = torch.nn.Linear(spec.shape.numel(), 4)

    def forward(self, images):
        return self.layer(images.flatten(1) / 255)


OWN_PARTS = {
    "encoder": {"hidden": 8, "depth": 1, "fields": {"image": Pixels}},
    "heads": {"action": BetaHead},
    "readout": lambda width: MaxAggregation(),
}


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        (partial(TSP, 6), gr.REINFORCE(frames_per_batch=1, samples=2, entropy_coeff=0.1)),
        (puzzles.Turns, gr.Imitation(frames_per_batch=16, samples=4, memory=True)),
        (puzzles.Mixed, gr.Imitation(frames_per_batch=8, expert=gr.GraphActor(puzzles.Mixed()))),
        (
            partial(VertexCover, 8, scored=True),
            gr.Imitation(frames_per_batch=8, expert=cover_expert, dagger=True),
        ),
    ],
)
def test_reinforce_and_imitation_run_on_the_device(device, env, algorithm):
    runs = [gr.train(env, algorithm, frames=1, device=own, **TINY) for own in (device, "cpu")]
    assert next(runs[0].policy.parameters()).device == device
    assert runs[0].metrics.keys() == runs[1].metrics.keys()
    assert all(norm > 0 for (_, norm) in runs[0].metrics["train/grad_norm"])


def dense_groups():
    return users_envs.DenseGroups().append_transform(gr.ProximityGraph(None))


@pytest.mark.parametrize(
    ("env", "algorithm", "options"),
    [
        (puzzles.Mixed, PPO(), {}),
        (EveryPart, PPO(memory=True), {"encoder": {"hidden": 8, "conv": GraphConv, "depth": 1}}),
        (TASKS[0], gr.DQN(**REPLAY), {}),
        (Fleet, gr.VDN(**REPLAY), {"encoder": {"hidden": 8, "conv": "gatv2", "depth": 1}}),
        (Churn, gr.QMIX(**REPLAY, prioritized=True), {}),
        (puzzles.Doors, gr.SAC(**REPLAY), {}),
        (puzzles.Supply, gr.SAC(**REPLAY), {}),
        (dense_groups, PPO(), {}),
        (puzzles.Pair, PPO(), {}),
        (puzzles.Echo, PPO(), {}),
        (puzzles.PickOrPass, gr.SAC(**REPLAY), {}),
        (puzzles.Abstain, gr.DQN(**REPLAY), {}),
        (puzzles.Turns, PPO(memory=True), {}),
        (puzzles.Turns, gr.DQN(**REPLAY), {}),
        (puzzles.Windfall, PPO(critic_only=["luck"]), {}),
        (puzzles.Duel, PPO(), {"fixed": {"blue": gr.GraphActor(puzzles.Duel(), group="blue")}}),
        (Sprayers, gr.SAC(**REPLAY), OWN_PARTS),
        (users_envs.GraphTensors, PPO(), {"encoder": lambda spec: GCN(1, 8, 1)}),
        (lambda: Churn().append_transform(StepCounter(3)), PPO(), {"workers": 1}),
    ],
)
def test_training_resuming_and_a_rollout_afterwards(device, env, algorithm, options, tmp_path):
    settings = (
        TINY | {"validations": 1, "out": tmp_path, "resume": True, "device": device} | options
    )
    for frames in (16, 32):
        run = gr.train(env, algorithm, frames=frames, **settings)
    assert next(run.policy.parameters()).device == device
    assert [frames for frames, _ in run.metrics["train/grad_norm"]] == [16, 32]
    code = {name: settings.get(name) for name in ("encoder", "heads", "readout")}
    on_cpu = gr.load_run(tmp_path, **code).policy
    # Greedy, since each device samples from a generator of its own.
    play = partial(gr.evaluate, env=env, episodes=2, greedy=True)
    returns = (play(own).returns for own in (run.policy, on_cpu))
    torch.testing.assert_close(*returns, atol=1e-2, rtol=1e-2)
    steps = gr.vectorize(env, 2).append_transform(InitTracker()).rollout(1, run.policy)
    assert steps[run.policy.out_keys[0]].device.type == "cpu"


@pytest.mark.parametrize("task", TASKS)
def test_evaluating_and_solving_leave_the_devices_generator_alone(device, task):
    actor, generator = gr.GraphActor(task()).to(device), torch.get_device_module(device)
    torch.rand(3, device=device)
    before = generator.get_rng_state(device)
    first, second = (gr.evaluate(actor, task, episodes=2, greedy=False) for _ in range(2))
    assert first == second
    instance = {
        JobShop: [[(0, 2), (1, 1)], [(1, 3)]],
        FlexibleJobShop: [[{0: 2, 1: 1}], [{1: 3}]],
        TSP: [[0, 0], [0, 1], [1, 0]],
    }.get(task.func, nx.cycle_graph(5))
    gr.solve(actor, task, instance, samples=2)
    found = gr.solve(actor, partial(task, device=device), instance, samples=2, baseline=False)
    numbers = [own for own in found.extras.values() if isinstance(own, float)]
    assert numbers == [pytest.approx(found.objective)]
    assert torch.equal(generator.get_rng_state(device), before)


def brief_swarm():
    return Swarm(robots=3).append_transform(StepCounter(4))


@pytest.mark.parametrize("task", [*TASKS, brief_swarm])
def test_nothing_needs_float64_on_the_device(device, task):
    env = task if task is brief_swarm else partial(task, device=device)
    with without_float64():
        run = gr.train(env, PPO(), frames=16, validations=1, device=device, **TINY)
        found = gr.evaluate(run.policy, env, episodes=2).returns
    assert found == pytest.approx(gr.evaluate(run.policy.cpu(), task, episodes=2).returns, abs=1e-2)


def test_gradients_are_clipped_without_foreach_kernels(device, monkeypatch):
    """Apple's mps has none."""
    for name in ("_device_has_foreach_support", "_has_foreach_support"):
        monkeypatch.setattr(clip_grad, name, lambda *arguments: False)
    ppo = PPO(max_grad_norm=1e-3)
    run = gr.train(puzzles.PickNode, ppo, frames=16, validations=0, device=device, **TINY)
    assert run.metrics["train/grad_norm"][0][1] > ppo.max_grad_norm


def test_the_second_gpu_notices_a_wait_for_the_first(device):
    steps = transitions([2]).to(device)
    refusal = pytest.raises(RuntimeError, match="Waited for the current device")
    with as_second_gpu(), refusal if device.type == "sim" else nullcontext():
        steps.to("cpu")


@pytest.mark.parametrize(
    ("env_is_there", "policy_is_there", "algorithm"),
    [
        (False, True, PPO()),
        (True, False, PPO()),
        (False, True, gr.REINFORCE(frames_per_batch=1, samples=2)),
    ],
)
def test_collecting_waits_for_a_second_gpu(device, env_is_there, policy_is_there, algorithm):
    env = partial(VertexCover, nodes=12, device=device if env_is_there else "cpu")
    options = {"frames": 1, "validations": 0, "device": device if policy_is_there else "cpu"}
    with as_second_gpu():
        run = gr.train(env, algorithm, **options, **TINY)
    assert run.metrics["train/grad_norm"][0][1] > 0


@pytest.mark.parametrize("env_is_there", [False, True])
def test_evaluating_waits_for_a_second_gpu(device, env_is_there):
    env = partial(VertexCover, nodes=5)
    actor = randomize(gr.GraphActor(env()))
    expected = gr.evaluate(actor, env, episodes=2).returns
    if env_is_there:
        env = partial(env, device=device)
    with as_second_gpu():
        found = gr.evaluate(actor if env_is_there else actor.to(device), env, episodes=2).returns
    assert found == pytest.approx(expected)


def test_storing_waits_for_a_second_gpu(device, tmp_path):
    env = VertexCover(nodes=5, num_envs=2, device=device)
    steps, buffer = env.rollout(2).to(device), ReplayBuffer(storage=gr.GraphStorage(4))
    with as_second_gpu():
        gr.save_rollout(tmp_path / "steps", steps, env)
        buffer.extend(steps.reshape(-1))
        assert len(gr.RolloutDataset(steps, env)) == 4
    assert as_lists(gr.load_rollout(tmp_path / "steps").steps.reshape(-1)) == as_lists(buffer[:])


def test_a_float64_field_is_refused_where_the_device_has_none(device):
    spec = gr.GraphSpec({"x": Unbounded((1,), dtype=torch.float64)})
    env = partial(
        Scripted,
        [gr.Observation({"x": [1], "edge_index": []})] * 2,
        spec=spec,
        action=gr.SelectNode(),
    )
    refusal = pytest.raises(ValueError, match=r"'graph', 'x'\) is float64")
    with without_float64(), refusal if device.type == "sim" else nullcontext():
        gr.train(env, PPO(), frames=16, device=device, **TINY)


def test_a_users_algorithm_trains_and_resumes_and_its_policy_is_saved(device, tmp_path):
    options = {"device": device, "out": tmp_path / "run", "resume": True, "validations": 0, **TINY}
    for frames in (16, 32):
        run = gr.train(Churn, A2C(frames_per_batch=16), frames=frames, **options)
    assert [frames for frames, _ in run.metrics["train/grad_norm"]] == [16, 32]
    assert {weight.device for weight in run.policy.parameters()} == {device}
    gr.save_run(tmp_path / "saved", run.policy, Churn)
    expected = {name: value.cpu() for name, value in run.policy.state_dict().items()}
    torch.testing.assert_close(dict(gr.load_run(tmp_path / "saved").policy.state_dict()), expected)


@pytest.mark.parametrize("algorithm", [PPO(memory=True), gr.SAC(**REPLAY)])
def test_a_warm_start_and_a_controller_cross_devices(device, algorithm):
    settings = TINY | {"frames": 16, "validations": 1, "instances": [nx.wheel_graph(6)]}
    on_cpu = gr.train(VertexCover, algorithm, **settings)
    moved = gr.train(
        partial(VertexCover, device=device), algorithm, init=on_cpu, device=device, **settings
    )
    back = gr.train(VertexCover, dataclasses.replace(algorithm, lr=0), init=moved, **settings)
    graph = {"x": [0.1, 0.9, 0.4], "edge_index": [[0, 1], [1, 2]]}
    controls = [gr.Controller(run.policy) for run in (moved, back)]
    for _ in range(3):
        assert controls[0](graph) == controls[1](graph)


@pytest.mark.parametrize("task", TASKS)
def test_a_tasks_baseline_plays_as_on_the_cpu(device, task):
    envs = task, partial(task, device=device)
    first, second = (gr.evaluate(task.func.baseline, env, episodes=2).returns for env in envs)
    assert first == pytest.approx(second, abs=1e-3)
