"""Packed graphs in TorchRL's own envs, collectors, losses and buffers."""

import functools
import itertools
from functools import partial

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule
from torchrl import data, envs, objectives
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.collectors.utils import split_trajectories
from torchrl.data import ReplayBuffer
from torchrl.modules import VDNMixer
from torchrl.objectives import DiscreteSACLoss, QMixerLoss, SoftUpdate
from torchrl.objectives.value import GAE

import graphrl as gr
from graphrl.ragged.tensor import store_and_index
from graphrl.tasks import Routing
from tests.support import (
    PLAIN,
    RICH,
    Churn,
    Drift,
    Foreign,
    as_lists,
    randomize,
    starting_workers_by,
    transitions,
)

BATCHER = gr.GraphBatcher(RICH)


def packed_drift():
    return envs.TransformedEnv(Drift(), gr.PackGraphs(RICH))


def packed_foreign(counts):
    return envs.TransformedEnv(Foreign(counts), gr.PackGraphs(PLAIN))


def first_node(tensordict):
    return tensordict.set("action", torch.zeros(tensordict.shape, dtype=torch.int64))


def rollout(env, policy=first_node, length=12, seed=0):
    env.set_seed(seed)
    return env.rollout(length, policy, break_when_any_done=False)


@pytest.mark.parametrize(
    "make",
    [Drift, packed_drift, Churn, lambda: gr.vectorize(Drift, 2), lambda: gr.vectorize(Churn, 2)],
)
def test_check_env_specs(make):
    envs.check_env_specs(make())


def test_step_counter_and_init_tracker_follow_partial_resets():
    env = envs.TransformedEnv(
        gr.vectorize(Drift, 3), envs.Compose(envs.StepCounter(), envs.InitTracker())
    )
    steps = rollout(env)
    done = steps["next", "done"][:, :-1]
    assert (done.any(0) & ~done.all(0)).any()
    assert torch.equal(steps["is_init"][:, 1:], done)
    assert torch.equal(steps["step_count"][:, 1:], (steps["step_count"][:, :-1] + 1) * ~done)


def test_serial_env_survives_sizes_that_sometimes_agree():
    env = envs.SerialEnv(2, packed_drift)
    for seed in range(10):
        steps = rollout(env, None, 6, seed)
        for part in (steps, steps["next"]):
            counts = part["graph", "x"].lengths()
            assert torch.equal(counts, part["graph", "clock"][..., 0].long())
            assert part["note"] == [[f"{n} nodes" for n in row] for row in counts.tolist()]
        assert ((steps["action"] >= 0) & (steps["action"] < steps["graph", "x"].lengths())).all()


@pytest.mark.parametrize("make", [Drift, packed_drift])
def test_parallel_env_equals_serial_env(make):
    serial = rollout(envs.SerialEnv(2, packed_drift))
    assert as_lists(rollout(envs.SerialEnv(2, make))) == as_lists(serial)
    env = envs.ParallelEnv(2, make, mp_start_method="fork")
    try:
        assert as_lists(rollout(env)) == as_lists(serial)
    finally:
        env.close()


def test_workers_equal_a_serial_run():
    makers = [functools.partial(packed_foreign, counts) for counts in [(3, 6, 2), (5, 1, 2)]]
    with starting_workers_by("fork"):
        collector = MultiSyncCollector(
            makers, first_node, frames_per_batch=4, total_frames=4, use_buffers=False
        )
    try:
        (batch,) = (batch.clone() for batch in collector)
    finally:
        collector.shutdown()
    serial = envs.SerialEnv(2, makers).rollout(2, first_node)
    assert batch["graph", "x"].lengths().tolist() == [[3, 6], [5, 1]]
    assert as_lists(batch.exclude("collector")) == as_lists(serial)


def test_collector_equals_rollout():
    env = gr.vectorize(Drift, 2)
    collector = Collector(env, first_node, frames_per_batch=8, total_frames=24)
    collector.set_seed(0)
    collector.reset()
    batches = torch.cat(list(collector), 1).exclude("collector")
    assert as_lists(batches) == as_lists(rollout(gr.vectorize(Drift, 2)))


def test_a_feature_transform_goes_before_or_after_packing():
    def norm():
        return envs.ObservationNorm(loc=1.0, scale=2.0, in_keys=[("graph", "x")])

    env = envs.TransformedEnv(Drift(), envs.Compose(norm(), gr.PackGraphs(RICH)))
    assert isinstance(env.observation_spec["graph"], gr.GraphSpec)
    scaled, raw = (rollout(e)["graph", "x"].concat() for e in (env, packed_drift()))
    torch.testing.assert_close(scaled, 2 * raw + 1)
    after = rollout(envs.TransformedEnv(packed_drift(), norm()))
    torch.testing.assert_close(after["graph", "x"].concat(), scaled)


def test_ppo_starts_at_ratio_one_and_has_gradients():
    env = gr.vectorize(Drift, 3)
    actor, critic = randomize(gr.GraphActor(env)), gr.GraphCritic(env)
    batch = rollout(env, actor)
    GAE(gamma=0.9, lmbda=0.9, value_network=critic)(batch)
    out = objectives.ClipPPOLoss(actor, critic)(batch.reshape(-1)[torch.randperm(36)[:20]])
    assert out["kl_approx"].abs() < 1e-5
    (out["loss_objective"] + out["loss_critic"]).backward()
    for module in (actor, critic):
        assert (
            next(m for m in module.modules() if isinstance(m, gr.GraphEncoder))
            .embedding.inputs[0]
            .weight.grad.abs()
            .sum()
            > 0
        )


def test_mappo_loss_runs_on_slots():
    env = gr.vectorize(Churn, 3)
    actor, critic = randomize(gr.GraphActor(env)), gr.GraphCritic(env)
    batch = rollout(env, actor)
    loss = objectives.MAPPOLoss(actor, critic, normalize_advantage=False)
    names = ("advantage", "value_target", "reward", "done", "terminated")
    keys = {name: ("agents", name) for name in names} | {"value": ("agents", "state_value")}
    loss.set_keys(**keys)
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=critic)
    gae.set_keys(**keys)
    out = loss(gae(batch))
    assert out["kl_approx"].abs() < 1e-5
    assert out["loss_critic"] > 0


@pytest.mark.parametrize("kind", [data.LazyTensorStorage, data.ListStorage, data.LazyStackStorage])
def test_stock_storages_hold_the_right_values(kind):
    buffer = data.ReplayBuffer(storage=kind(3))
    added = transitions([3, 5, 1, 4])
    for step in BATCHER.pack(added).split(2):
        buffer.extend(step)
    assert [as_lists(buffer[i]) for i in range(3)] == [as_lists(added[i]) for i in (3, 1, 2)]


def test_lazy_tensor_storage_sheds_dead_rows():
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(20))
    for _ in range(50):
        buffer.extend(BATCHER.pack(transitions([4, 6] * 4)))
    assert store_and_index(buffer.storage._storage["graph", "x"])[0].rows <= 2.5 * 100


def per_node(batch):
    return batch.set("action", batch["graph", "x"])


IMPOSSIBLE = [
    (lambda b, path: per_node(b).memmap(path), "GraphStorage"),
    (lambda b, _: per_node(b).consolidate(), "consolidate=False"),
    (lambda b, _: split_trajectories(b, as_nested=True), "without as_nested"),
    (lambda b, _: b["graph", "x"].sum(), "GraphBatcher."),
    (lambda b, _: b.numpy(), "to_list()"),
    (lambda b, _: b["graph", "x"].requires_grad_(), "no gradients"),
]


@pytest.mark.parametrize(("call", "alternative"), IMPOSSIBLE)
def test_what_cannot_work_names_the_alternative(call, alternative, tmp_path):
    batch = rollout(gr.vectorize(Drift, 2)).exclude("note", ("next", "note"))
    with pytest.raises((NotImplementedError, ValueError)) as refusal:
        call(batch, tmp_path)
    assert alternative in str(refusal.value)


def test_gather_picks_whole_steps():
    batch, index = rollout(gr.vectorize(Drift, 2)), torch.tensor([[5, 0, 5], [1, 11, 2]])
    steps = as_lists(batch)
    expected = [[steps[env][t] for t in row] for env, row in enumerate(index.tolist())]
    assert as_lists(batch.gather(1, index)) == expected
    out = batch[:, :3].clone()
    batch.gather(1, index, out=out)
    assert as_lists(out) == expected


def test_multi_step_looks_ahead_to_the_end_of_the_episode():
    batch = rollout(gr.vectorize(Drift, 2))
    graphs, done = as_lists(batch["next", "graph"]), batch["next", "done"].squeeze(-1).tolist()
    found = as_lists(data.MultiStep(gamma=0.9, n_steps=3)(batch)["next", "graph"])
    for env, t in itertools.product(range(2), range(12)):
        last = next(u for u in range(t, 12) if done[env][u] or u in (t + 2, 11))
        assert found[env][t] == graphs[env][last]


def test_bytes_counts_the_index_and_each_element_in_use_once():
    x = gr.Ragged.from_list([torch.ones(3, 2), torch.ones(5, 2), torch.ones(100, 2)])
    steps = TensorDict(x=x[[0, 1, 1]], reward=torch.ones(3), batch_size=[3])
    assert steps["x"].nbytes == 3 * 8 + (3 + 5) * 2 * 4
    assert steps.bytes() == steps["x"].nbytes + 3 * 4


def test_a_buffer_pins_the_values_of_its_samples(monkeypatch):
    pinned = []

    def pin(tensor):  # the real one needs an accelerator
        pinned.append(tensor.clone())
        return pinned[-1]

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    steps = BATCHER.pack(transitions([3, 5]))
    buffer = ReplayBuffer(storage=gr.GraphStorage(2), pin_memory=True)
    buffer.extend(steps)
    for found in (steps.pin_memory(), buffer[:]):
        assert as_lists(found) == as_lists(steps)
        assert any(store_and_index(found["graph", "x"])[0].values is tensor for tensor in pinned)


@pytest.mark.parametrize("kind", [data.ReplayBuffer, data.TensorDictReplayBuffer])
@pytest.mark.parametrize("whole_batches", [True, False])
def test_a_collector_fills_a_graph_storage_with_single_steps(kind, whole_batches):
    buffer = kind(storage=gr.GraphStorage(20), sampler=data.PrioritizedSampler(20, 1, 1))
    collector = Collector(
        gr.vectorize(Drift, 2),
        first_node,
        frames_per_batch=8,
        total_frames=24,
        replay_buffer=buffer,
        extend_buffer=whole_batches,
    )
    collector.set_seed(0)
    collector.reset()
    list(collector)
    played = rollout(gr.vectorize(Drift, 2))
    writes = played.split(4 if whole_batches else 1, 1)
    expected = [step for write in writes for row in as_lists(write) for step in row]
    assert as_lists(buffer[:].exclude("collector", "index")) == expected[20:] + expected[4:20]
    assert buffer.write_count == 24
    assert len(buffer.sample(500, return_info=True)[1]["index"].unique()) == 20


def test_text_survives_packing_a_lazy_rollout():
    steps = lazy_stack([rollout(Drift(), seed=seed) for seed in (0, 1)])
    packed = BATCHER.pack(steps)
    assert as_lists(BATCHER.unpack(packed)) == as_lists(steps)
    assert packed[1, 0]["note"] == "3 nodes"


@pytest.mark.parametrize("kind", ["qmix", "sac"])
def test_stock_value_losses_run_on_packed_steps(kind):
    env = gr.vectorize(partial(Churn, reward="team") if kind == "qmix" else Drift, 2)
    steps, q = env.rollout(8, break_when_any_done=False).reshape(-1), gr.GraphQ(env)
    if kind == "qmix":
        mixer = TensorDictModule(
            VDNMixer(4, "cpu"), [("agents", "chosen_action_value")], ["chosen_action_value"]
        )
        loss = QMixerLoss(q, mixer, action_space="categorical")
    else:
        options = {"action_space": "categorical", "target_entropy": 0.1}
        loss = DiscreteSACLoss(gr.GraphActor(env), [q, gr.GraphQ(env)], **options)
    SoftUpdate(loss, tau=0.1)
    sum(value for name, value in loss(steps).items() if name.startswith("loss")).backward()
    gradients = torch.cat([p.grad.flatten() for p in loss.parameters() if p.grad is not None])
    assert gradients.isfinite().all()
    assert gradients.any()


@pytest.mark.parametrize("make_env", [Routing, partial(Churn, 6), Drift])
def test_all_that_reads_steps_takes_a_rollout_that_is_partly_dense_and_partly_lazy(
    make_env, tmp_path
):
    env = make_env()
    env.set_seed(0)
    actor, batcher = gr.GraphActor(env), gr.GraphBatcher(env.observation_spec)
    steps = env.rollout(5, actor, break_when_any_done=False)
    packed, buffer = (
        batcher.pack(steps),
        ReplayBuffer(storage=gr.GraphStorage(5, spec=env.observation_spec)),
    )
    buffer.extend(steps)
    gr.save_rollout(tmp_path / "f", steps, env)
    assert as_lists(buffer[:]) == as_lists(gr.load_rollout(tmp_path / "f").steps)
    assert batcher(steps).data.num_edges == batcher(packed).data.num_edges
    torch.testing.assert_close(actor.get_dist(steps).entropy(), actor.get_dist(packed).entropy())
    assert len(gr.RolloutDataset(steps, env)) == len(gr.RandomPolicy(env)(steps)) == 5
