"""Tune PPO with Optuna, and stop the trials that fall behind. Needs `pip install optuna`."""

from functools import partial

import optuna

import graphrl as gr
from graphrl.tasks import VertexCover


def objective(trial: optuna.Trial, frames: int) -> float:
    ppo = gr.PPO(
        lr=trial.suggest_float("lr", 1e-5, 1e-2, log=True),
        entropy_coeff=trial.suggest_float("entropy_coeff", 1e-3, 0.3, log=True),
        frames_per_batch=256,
    )

    def report(frames: int, metrics: dict[str, float], policy: object) -> bool:
        if "validation/return" not in metrics:
            return False
        trial.report(metrics["validation/return"], frames)
        return trial.should_prune()

    run = gr.train(partial(VertexCover, 20), ppo, frames=frames, validations=4, callback=report)
    if run.ended_by == "callback":
        raise optuna.TrialPruned
    return dict(run.metrics["validation/return"])[run.frames]


def main(trials: int = 12, frames: int = 4096) -> optuna.Study:
    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(2)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(partial(objective, frames=frames), n_trials=trials)
    return study


if __name__ == "__main__":
    print(main().best_params)
