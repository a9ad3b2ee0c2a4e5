"""Collecting in workers. test_pool.py has the faults of processes."""

import multiprocessing

import psutil
import pytest
import torch

import graphrl as gr
from graphrl.envs.vectorize import vectorize
from graphrl.runs.folder import lock_run
from graphrl.runs.train_config import TrainConfig
from graphrl.training.clock import TimedPolicy
from graphrl.training.collectors import worker_collector
from tests import puzzles
from tests.faulty import noted, survivors, train, train_stubborn
from tests.support import RICH, Drift, starting_workers_by
from tests.training.jobs import forever, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


def two_workers(env, actor, frames):
    algorithm = gr.PPO(frames_per_batch=frames)
    config = TrainConfig(env=env, algorithm=algorithm, frames=frames, num_envs=4)
    return worker_collector(
        config, TimedPolicy(actor), config.algorithm.frames_per_batch, seed=0, workers=2
    )


@pytest.fixture(autouse=True)
def _fork():
    with starting_workers_by("fork"):
        yield
    assert not multiprocessing.active_children()


def test_workers_with_their_own_seeds_act_on_the_new_weights(tmp_path):
    run = train(notes=tmp_path / "notes", workers=2)
    returns = [value for _, value in run.metrics["train/return"]]
    assert returns[0] < 0.3 < 0.9 < returns[-1]
    _glance, *of_workers = noted(tmp_path / "notes")
    processes, _, draws = map(set, zip(*of_workers, strict=True))
    assert (len(processes), len(draws)) == (2, 8)
    assert not any(psutil.pid_exists(int(pid)) for pid in processes)


def test_a_workers_batch_is_packed_and_keeps_its_text():
    actor = gr.GraphActor(Drift())
    with two_workers(Drift, actor, 24) as collect:
        batch = collect()
    sizes = batch["graph", "x"].lengths()
    assert batch["note"] == [[f"{n} nodes" for n in row] for row in sizes.tolist()]
    assert gr.GraphBatcher(RICH)(batch).data.clock.flatten().tolist() == sizes.flatten().tolist()
    torch.testing.assert_close(
        actor.get_dist(batch).log_prob(batch["action"]), batch["action_log_prob"]
    )


def test_memory_carries_over_between_a_workers_batches():
    actor = gr.GraphActor(vectorize(puzzles.Recall, 1), memory=True)
    with two_workers(puzzles.Recall, actor, 8) as collect:
        first, second = collect()["agents"], collect()["agents"]
    assert first["next_memory"][:, -1].abs().sum() > 0
    assert torch.equal(second["memory"][:, 0], first["next_memory"][:, -1])


def test_the_same_seed_gives_the_same_run_whether_workers_fork_or_spawn():
    forked = train(frames=256, workers=1)
    with starting_workers_by("spawn"):
        spawned = train(frames=256, workers=1)
    assert forked.metrics["train/return"] == spawned.metrics["train/return"]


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


def test_workers_close_their_envs_and_what_the_envs_started_ends(tmp_path):
    train_stubborn(tmp_path)
    assert len(list(tmp_path.glob("*.closed"))) == 2
    assert survivors(tmp_path) == []


def test_the_workers_of_a_killed_trainer_do_not_hold_its_folder_and_then_end(tmp_path):
    def hang(frames, metrics, policy):
        (tmp_path / "training").touch()
        forever()

    options = {"out": tmp_path / "run", "callback": hang}
    trainer = multiprocessing.Process(target=train_stubborn, args=[tmp_path], kwargs=options)
    trainer.start()
    wait_until(lambda: (tmp_path / "training").exists() or not trainer.is_alive())
    workers = psutil.Process(trainer.pid).children()
    for worker in workers:
        worker.suspend()  # as on a machine with no time for them
    trainer.kill()
    trainer.join()
    try:
        with lock_run(tmp_path / "run", overwrite=False, resume=True):
            assert len(survivors(tmp_path)) == 4
    finally:
        for worker in workers:
            worker.resume()
    wait_until(lambda: not survivors(tmp_path))
