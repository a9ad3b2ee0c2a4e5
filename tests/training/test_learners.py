"""Data-parallel learning."""

import copy
import multiprocessing
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch
import torch.distributed.run

import graphrl as gr
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import build_learner
from graphrl.policy.networks import NetworkOptions, Networks
from graphrl.runs.checkpoint import load_weights, weights_of
from graphrl.storage.step_table import concatenate
from graphrl.training.connections import connect_on_loopback, unused_part
from tests import puzzles
from tests.faulty import Located, noted, train
from tests.support import Churn, learner_of
from tests.training import ranks
from tests.training.jobs import forever
from tests.training.ranks import ENCODER, SETTINGS, gradients_of


@pytest.fixture(autouse=True)
def _no_process_is_left():
    yield
    assert not multiprocessing.active_children()


def without_agents(batch, group, acting_only=False):
    batch = batch.clone()
    for step in (batch, batch["next"]):
        step[group, "mask"].fill_(False)
        if not acting_only:
            step[group, "id"].fill_(-1)
    return batch


@pytest.mark.parametrize(
    ("make_env", "settings", "change"),
    [
        (puzzles.PickNode, {}, lambda batch: batch),
        (Churn, {"memory": True}, lambda batch: batch),
        (Churn, {}, partial(without_agents, group="agents")),
        (Churn, {}, partial(without_agents, group="agents", acting_only=True)),
        (puzzles.Doors, {"shared_groups": False}, partial(without_agents, group="pilots")),
    ],
)
def test_two_learners_update_as_one_does_on_the_joined_batch(make_env, settings, change, tmp_path):
    env, algorithm = gr.vectorize(make_env, 4), gr.PPO(**SETTINGS, **settings)
    env.set_seed(0)
    alone, *both = (learner_of(algorithm, env, **ENCODER) for _ in range(3))
    with torch.no_grad():
        batch = env.rollout(8, alone.explorer, break_when_any_done=False)
    halves = [batch[:2], change(batch[2:])]
    weights = copy.deepcopy(weights_of(alone))

    def learn(rank):
        load_weights(both[rank], weights)
        both[rank].peers = connect_on_loopback(tmp_path / "meeting", rank, 2)
        return both[rank].learn(halves[rank], 0)

    with ThreadPoolExecutor(2) as pool:
        metrics = list(pool.map(learn, range(2)))
    expected = alone.learn(concatenate(halves, 0), 0)
    for learner, own in zip(both, metrics, strict=True):
        torch.testing.assert_close(gradients_of(learner), gradients_of(alone), atol=1e-5, rtol=1e-3)
        torch.testing.assert_close(dict(learner.named_buffers()), dict(alone.named_buffers()))
        assert own == pytest.approx(expected, rel=0.05, abs=1e-5)


@pytest.mark.parametrize("change", [lambda batch: batch, partial(without_agents, group="agents")])
def test_two_learners_log_the_likelihood_of_the_joined_batch(change, tmp_path):
    env, algorithm = gr.vectorize(Churn, 4), gr.REINFORCE(entropy_coeff=0.1, lr=0)
    env.set_seed(0)
    alone = learner_of(algorithm, env, **ENCODER)
    with torch.no_grad():
        batch = env.rollout(8, alone.explorer, break_when_any_done=False)
    parts, weights = [batch[:1], change(batch[1:])], torch.tensor([5.0, -1, 2, 0.5])

    def learn(rank):
        learner = copy.deepcopy(alone)
        learner.peers = connect_on_loopback(tmp_path / "meeting", rank, 2)
        learner.update = lambda part, _: learner.fit(part, [weights.split([1, 3])[rank]])
        return learner.learn(parts[rank], 0)

    with ThreadPoolExecutor(2) as pool:
        logged, _ = pool.map(learn, range(2))
    joined = concatenate(parts, 0)
    acts, distribution = joined["agents", "mask"], alone.policy.get_dist(joined)
    losses = -weights.view(4, 1, 1) * distribution.log_prob(joined["agents", "action"])
    assert logged["agents/loss"] == pytest.approx(losses[acts].mean().item(), rel=1e-4)
    entropy = distribution.entropy()[acts].mean().item()
    assert logged["agents/entropy"] == pytest.approx(entropy, rel=1e-4)


def test_restarted_learners_meet_among_keys_that_no_earlier_attempt_wrote():
    store = torch.distributed.HashStore()

    def meet(attempt, rank):
        time.sleep(0.06 * (rank == attempt))  # each in turn comes last
        part = unused_part(store, rank, 3)
        part.set(f"address {rank}", str(attempt))
        return [int(part.get(f"address {other}")) for other in range(3)]

    with ThreadPoolExecutor(3) as pool:
        for attempt in range(3):
            assert list(pool.map(partial(meet, attempt), range(3))) == [[attempt] * 3] * 3
    store.set_timeout(timedelta(milliseconds=10))
    with pytest.raises(TimeoutError, match="Only 1 of 3 learners came"):
        unused_part(store, 0, 3)


def skip_descend(learner, rank):
    if rank == 0:
        learner.descend(torch.zeros((), requires_grad=True))


def ask_alone(learner, rank):
    if rank == 1:
        learner.from_each_learner(1)


def step_alone(learner, rank):
    next(learner.parameters()).data += rank


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (skip_descend, "Learner 0 calls descend while learner 1 ends its update"),
        (ask_alone, "Learner 0 ends its update while learner 1 calls from_each_learner"),
        (step_alone, "weights have parted"),
    ],
)
def test_learners_that_do_not_work_together_are_told_so(update, message, tmp_path):
    first = learner_of(gr.PPO(), puzzles.PickNode(), **ENCODER)
    both = [first, copy.deepcopy(first)]

    def learn(rank):
        both[rank].peers = connect_on_loopback(tmp_path / "meeting", rank, 2)
        both[rank].update = lambda batch, progress: update(both[rank], rank)
        with pytest.raises(RuntimeError, match=message):
            both[rank].learn(None, 0)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(learn, range(2)))


def torchrun(*arguments):
    """One node. Its learner is forked, and so need not import torch again."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    options = "--nnodes=2 --local-addr=127.0.0.1 --rdzv-backend=c10d --rdzv-conf=store_type=file"
    torch.distributed.run.main([*options.split(), "--start-method=fork", *arguments])


def test_two_torchrun_nodes_give_the_gradient_of_one_process(tmp_path):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    script = ["--run-path", ranks.__file__, str(tmp_path), str(store.port)]
    arguments = [f"--rdzv-endpoint={tmp_path / 'meeting'}", *script]
    nodes = [multiprocessing.Process(target=torchrun, args=arguments) for _ in range(2)]
    for node in nodes:
        node.start()
    for node in nodes:
        node.join(300)
        node.terminate()
    assert [node.exitcode for node in nodes] == [0, 0]

    batches, weights, gradients = zip(
        *(torch.load(tmp_path / f"update{rank}.pt", weights_only=False) for rank in range(2)),
        strict=True,
    )
    assert batches[0]["agents", "mask"].sum() != batches[1]["agents", "mask"].sum()
    networks = Networks(EnvSchema.of(Churn()), NetworkOptions(ENCODER), True, normalize=None)
    alone = build_learner(gr.PPO(**SETTINGS), networks)
    load_weights(alone, weights[0])
    alone.learn(concatenate(batches, 0), 0)
    for own in gradients:
        torch.testing.assert_close(own, gradients_of(alone), atol=1e-5, rtol=1e-3)

    run = gr.load_run(tmp_path / "run0")
    assert not (tmp_path / "run1").exists()
    assert [frames for frames, _ in run.metrics["seconds"]] == [64, 128]
    for rank in range(2):
        frames, policy = torch.load(tmp_path / f"result{rank}.pt")
        assert frames == run.frames
        torch.testing.assert_close(policy, run.policy.state_dict())
        assert 60 <= min(torch.load(tmp_path / f"silence{rank}.pt")) <= 300


def test_learners_with_their_own_envs_learn_are_interrupted_and_resume(tmp_path):
    def interrupt(frames, metrics, policy):
        if frames == 256:
            os.kill(os.getpid(), signal.SIGINT)

    notes = tmp_path / "notes"
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", notes=notes, learners=2, callback=interrupt)
    processes, _, draws = map(set, zip(*noted(notes)[1:], strict=True))  # after the glance
    assert (len(processes), len(draws)) == (2, 8)
    assert [psutil.pid_exists(int(pid)) for pid in processes].count(True) == 1
    assert gr.load_run(tmp_path / "run", checkpoint="last").frames == 256
    run = train(tmp_path / "run", notes=notes, learners=2, resume=True)
    frames, returns = zip(*run.metrics["train/return"], strict=True)
    assert frames == tuple(range(frames[0], 1025, frames[0]))
    assert returns[0] < 0.3 < 0.9 < returns[-1]


class SecondFails(Located):
    def __init__(self, fault):
        super().__init__(fault=fault if multiprocessing.parent_process() else "")
        if self.fault == "die" and not os.fork():  # a helper, which inherits the connections
            forever()

    def act(self, action):
        try:
            return super().act(action)
        except ZeroDivisionError as error:
            error.add_note("More than a pipe holds. " * 100_000)
            raise

    def observe(self):
        if self.fault == "die" and self.count == 39:
            time.sleep(2)  # until learner 0 has seen the helper
        return super().observe()


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [("raise", ZeroDivisionError, "In learner 1"), ("die", ChildProcessError, "Resume the run")],
)
def test_a_failed_learner_ends_the_run_and_leaves_a_checkpoint(fault, error, message, tmp_path):
    algorithm, options = gr.PPO(frames_per_batch=32), {"num_envs": 2, "encoder": ENCODER}
    env, out = partial(SecondFails, fault), tmp_path / "run"
    with pytest.raises(error, match=message):
        gr.train(env, algorithm, frames=256, out=out, learners=2, **options)
    assert gr.load_run(out, checkpoint="last").frames == 32
    run = gr.train(env, algorithm, frames=64, out=out, resume=True, **options)
    assert [frames for frames, _ in run.metrics["seconds"]] == [32, 64]


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (gr.DQN(), {"learners": 2}, "DQN cannot share its updates"),
        (gr.PPO(), {"learners": 0}, "from 1 to num_envs"),
        (gr.PPO(), {"learners": 17}, "from 1 to num_envs"),
        (gr.PPO(), {"learners": 4, "workers": 5}, "needs an env"),
        (gr.PPO(), {"learners": 2, "backend": "ray"}, "torchrun"),
    ],
)
def test_what_cannot_be_shared_is_refused(algorithm, options, message):
    with pytest.raises(ValueError, match=message):
        gr.train(puzzles.PickNode, algorithm, frames=2048, **options)


def test_learners_must_be_as_many_as_torchrun_started(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="learners=2, but 4 processes"):
        train(learners=2)
    with pytest.warns(UserWarning, match="pass learners=4"):
        train(frames=1)
