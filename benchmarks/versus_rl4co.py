"""Train RL4CO's attention model on its own TSP env, and solve TSPLIB files with it.

pip install rl4co==0.7.0
NUMBA_NUM_THREADS=1 python -m benchmarks.versus_rl4co SECONDS BEST.csv FILE...

Its own env has 50 uniformly random cities in the unit square.
"""

import argparse
import copy
import csv
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback
from rl4co.envs import TSPEnv
from rl4co.models import AttentionModel
from rl4co.utils.trainer import RL4COTrainer
from tensordict import TensorDict

from graphrl.tasks.tsp.instances import Cities, read


def train(seconds: float) -> Any:
    """Small batches and epochs, so that a short run has many updates and a current baseline."""
    model = AttentionModel(
        TSPEnv(generator_params={"num_loc": 50}),
        baseline="rollout",
        batch_size=64,
        train_data_size=6400,
        val_data_size=256,
        optimizer_kwargs={"lr": 2e-4},
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    deadline = time.process_time() + seconds
    weights: dict[float, Any] = {}  # by their tour length in validation

    def stop_in_time(trainer: Any, *_: Any) -> None:
        trainer.should_stop = time.process_time() > deadline

    def keep_weights(trainer: Any, *_: Any) -> None:
        length = -float(trainer.callback_metrics["val/reward"])
        weights[length] = copy.deepcopy(model.policy.state_dict())
        print(f"{trainer.global_step} updates: tours of {length:.2f} in its own env", flush=True)

    hooks = LambdaCallback(
        # Its rollout baseline leaves the policy in eval mode, which freezes the batch norms.
        on_train_epoch_start=lambda *_: model.policy.train(),
        on_train_batch_end=stop_in_time,
        on_validation_end=keep_weights,
    )
    limits = {"callbacks": [hooks], "max_epochs": 10_000}
    # Its default precision is meant for a GPU.
    trainer = RL4COTrainer(
        accelerator="cpu", precision=32, matmul_precision="highest", **limits, **quiet
    )
    trainer.fit(model)
    model.policy.load_state_dict(weights[min(weights)])
    return model.eval()


@torch.no_grad()
def shortest(model: Any, cities: Cities, **decoding: Any) -> float:
    places = torch.view_as_real(torch.from_numpy(cities.plane)).float()
    state = model.env.reset(TensorDict({"locs": places[None]}, [1]))
    tours = model.policy(state, model.env, phase="test", **decoding)["actions"]
    return min(map(cities.length, tours.numpy()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, help="the CPU time to train for")
    parser.add_argument("best", type=Path, help="a CSV file of instance and best known value")
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    best = {row[0]: row[1] for row in csv.reader(arguments.best.read_text().splitlines())}
    torch.set_num_threads(1)  # a thread that spins while it waits would use up the CPU time
    torch.manual_seed(0)
    model, rows = train(arguments.seconds), []
    for file in arguments.files:
        cities, started = read(file), time.monotonic()
        starts = {"decode_type": "multistart_greedy", "num_starts": len(cities)}
        lengths = shortest(model, cities, decode_type="greedy"), shortest(model, cities, **starts)
        rows.append([*(own / int(best[file.stem]) for own in lengths), time.monotonic() - started])
    greedy, every, seconds = map(fmean, zip(*rows, strict=True))
    print(f"greedy {greedy:.4f}  from every city {every:.4f}  {seconds:.1f} s")
