"""These run on the CPU, and on a GPU too wherever one is present."""

import pytest
import torch
from hypothesis import given
from torchrl.data import ReplayBuffer

import graphrl as gr
from graphrl.data.ragged import parts
from graphrl.tasks import JobShop, MaxCut, VertexCover
from tests import puzzles
from tests.support import RICH, Churn, as_lists, randomize, sizes, transitions

pytestmark = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])


def test_packing_batching_and_replay_stay_on_the_device(device):
    batcher, steps = gr.GraphBatcher(RICH), transitions([3, 0, 5, 3])
    buffer = ReplayBuffer(storage=gr.GraphStorage(4, device=device), batch_size=3)
    for _ in range(5):
        buffer.extend(batcher.pack(steps.to(device)))
    assert as_lists(buffer[:]) == as_lists(steps)
    assert batcher(buffer.sample()).data.edge_index.device.type == device
    assert torch.equal(batcher(buffer[:]).data.parent.cpu(), batcher(steps).data.parent)


@given(counts=sizes)
def test_the_gpus_way_to_find_equal_elements_agrees_with_the_cpus(device, counts):
    store, _ = parts(gr.Ragged.from_list([torch.randint(2, (2, n)) for n in counts * 3], 1))
    moved = type(store)(store.values.to(device), store.offsets.to(device), 1)
    assert moved._first_copies_on_device().tolist() == store.first_copies().tolist()


@pytest.mark.parametrize("task", [VertexCover, JobShop, MaxCut])
def test_a_task_and_a_policy_give_what_they_give_on_the_cpu(device, task):
    env = task(num_envs=2, device=device)
    actor = randomize(gr.GraphActor(env)).to(device)
    steps = env.rollout(3, actor)
    expected = actor.cpu().get_dist(steps.cpu()).log_prob(steps["action"].cpu())
    torch.testing.assert_close(steps["action_log_prob"].cpu(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        (puzzles.Mixed, gr.PPO(frames_per_batch=32)),
        (Churn, gr.QMIX(frames_per_batch=32, warmup_frames=0, updates=1, prioritized=True)),
        (puzzles.Doors, gr.SAC(frames_per_batch=32, warmup_frames=0, updates=1)),
    ],
)
def test_training_and_resuming(device, env, algorithm, tmp_path):
    for frames in (32, 64):
        options = {"validations": 1, "out": tmp_path, "resume": True, "device": device}
        run = gr.train(env, algorithm, frames=frames, **options)
    assert next(run.policy.parameters()).device.type == device
    assert gr.load_run(tmp_path, checkpoint="last").frames == 64
