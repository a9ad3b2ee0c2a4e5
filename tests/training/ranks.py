"""A training script for torchrun. Each learner saves its batch, its weights and its gradient."""

import os
import socket
import sys
from pathlib import Path

import psutil
import torch

import graphrl as gr
from graphrl.algorithms.ppo import PPOLearner
from graphrl.runs.checkpoint import weights_of
from tests.support import Churn

SETTINGS = {"frames_per_batch": 64, "minibatch_size": 64, "epochs": 1, "max_grad_norm": 0}
SETTINGS |= {"gamma": 0.9, "lmbda": 0.6}  # which train would choose, and a bare learner not
ENCODER = {"hidden": 8, "depth": 1}


def gradients_of(learner):
    return {name: own.grad for name, own in learner.named_parameters() if own.grad is not None}


def seconds_of_silence():
    """After which the kernel ends each connection that it probes."""
    for connection in psutil.Process().net_connections("tcp"):
        with socket.fromfd(connection.fd, connection.family, socket.SOCK_STREAM) as link:
            if link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
                options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
                idle, interval, count = (link.getsockopt(socket.IPPROTO_TCP, o) for o in options)
                yield idle + interval * count


def main(folder, port):
    # The test's store listens on loopback alone, and torchrun's would listen everywhere.
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="True"
    )
    rank, update = int(os.environ["RANK"]), PPOLearner.update

    def noted_update(learner, batch, progress):
        weights = {name: own.detach().clone() for name, own in weights_of(learner).items()}
        update(learner, batch, progress)
        torch.save((batch, weights, gradients_of(learner)), folder / f"update{rank}.pt")
        torch.save(list(seconds_of_silence()), folder / f"silence{rank}.pt")

    PPOLearner.update = noted_update
    options = {"encoder": ENCODER, "num_envs": 4, "validations": 1, "learners": 2}
    for frames in (64, 128):  # the nodes share no disk
        out = folder / f"run{rank}"
        run = gr.train(Churn, gr.PPO(**SETTINGS), frames=frames, out=out, resume=True, **options)
    assert run.ended_by == "frames"
    torch.save((run.frames, run.policy.state_dict()), folder / f"result{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
