import multiprocessing

import psutil
import pytest
import torch

import graphrl as gr
from graphrl.envs.vector import vectorize
from graphrl.training.collection import in_workers
from tests import puzzles
from tests.faulty import noted, train
from tests.support import RICH, Drift

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")
TWO = {"num_envs": 4, "workers": 2, "backend": "process", "address": None}


@pytest.fixture(autouse=True)
def start_method(request):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(getattr(request, "param", "fork"), force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"], indirect=True)
def test_workers_with_their_own_seeds_act_on_the_new_weights(tmp_path):
    run = train(notes=tmp_path / "notes", workers=2)
    returns = [value for _, value in run.metrics["train/return"]]
    assert returns[0] < 0.3 < 0.9 < returns[-1]
    processes, _, draws = map(set, zip(*noted(tmp_path / "notes"), strict=True))
    assert (len(processes), len(draws)) == (2, 8)
    assert not any(psutil.pid_exists(int(pid)) for pid in processes)


def test_a_workers_batch_is_packed_and_keeps_its_text():
    actor = gr.GraphActor(Drift())
    with in_workers(Drift, actor, 24, 0, **TWO) as collect:
        batch = collect()
    sizes = batch["graph", "x"].lengths()
    assert batch["note"] == [[f"{n} nodes" for n in row] for row in sizes.tolist()]
    assert gr.GraphBatcher(RICH)(batch).data.clock.flatten().tolist() == sizes.flatten().tolist()
    torch.testing.assert_close(
        actor.get_dist(batch).log_prob(batch["action"]), batch["action_log_prob"]
    )


def test_memory_carries_over_between_a_workers_batches():
    actor = gr.GraphActor(vectorize(puzzles.Recall, 1), memory=True)
    with in_workers(puzzles.Recall, actor, 8, 0, **TWO) as collect:
        first, second = collect()["agents"], collect()["agents"]
    assert first["next_memory"][:, -1].abs().sum() > 0
    assert torch.equal(second["memory"][:, 0], first["next_memory"][:, -1])


def test_the_same_seed_gives_the_same_run():
    first, second = (train(frames=256, workers=2).metrics["train/return"] for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    ("fault", "workers", "error", "message"),
    [
        ("raise", 2, ZeroDivisionError, "own words\nIn env 0, at step 0.\nIn worker 0"),
        ("die", 2, ChildProcessError, "A worker died"),
        ("nan", 2, ValueError, "'x': expected finite values"),
        ("reward", 0, ValueError, "a reward must be one finite number"),
        ("loss", 0, FloatingPointError, "The loss is nan"),
    ],
)
def test_a_fault_stops_the_run_with_its_source_and_keeps_a_checkpoint(
    fault, workers, error, message, tmp_path
):
    with pytest.raises(error, match=message):
        train(tmp_path, fault=fault, workers=workers)
    policy = gr.load_run(tmp_path, checkpoint="last").policy
    assert all(weight.isfinite().all() for weight in policy.parameters())
