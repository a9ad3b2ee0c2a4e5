"""Kill a run with SIGKILL at random moments, and check that it always resumes."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import graphrl as gr
from graphrl.training.processes import is_alive

BATCH = 32
_PATIENCE = 900  # seconds; a limit only so that a failure does not hang
# It saves after every batch, so that many kills land in a save.
_TRAINER = """
import multiprocessing, sys
from graphrl.cli.main import main
from graphrl.training import tracker
multiprocessing.set_start_method("fork", force=True)
tracker.RunTracker._next_save = property(lambda self: 0, lambda self, value: None)
sys.exit(main(sys.argv[1:]))
"""


def _changed(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.exists() else None


def survives_kills(folder: Path, kills: int) -> dict[str, int]:
    run, rng, in_save = folder / "run", random.Random(0), 0
    log = run / "metrics" / "scalars" / "seconds.csv"
    settings = f"frames=1e9 num_envs=2 workers=1 validations=0 algorithm.frames_per_batch={BATCH}"
    arguments = ["max_cut", *settings.split(), "algorithm.warmup_frames=0", "algorithm.updates=1"]
    arguments += ["--out", str(run)]
    for kill in range(kills):
        before = _changed(log)
        trainer = psutil.Popen([sys.executable, "-c", _TRAINER, "train", *arguments])
        while _changed(log) == before or not (run / "last.safetensors").exists():
            if trainer.poll() is not None:
                raise RuntimeError(f"The run did not resume after {kill} kills.")
            time.sleep(0.02)
        time.sleep(rng.uniform(0, 1))
        while kill % 2 and not any(run.glob(".*.tmp")) and trainer.poll() is None:
            pass
        if trainer.poll() is not None:
            raise RuntimeError(f"The run ended by itself after {kill} kills.")
        workers = trainer.children()
        trainer.kill()
        trainer.wait()
        in_save += any(run.glob(".*.tmp"))
        deadline = time.monotonic() + _PATIENCE
        while any(map(is_alive, workers)):
            if time.monotonic() > deadline:
                raise RuntimeError("A worker outlived its trainer.")
            time.sleep(0.02)
        arguments = ["--resume", str(run)]
    frames = gr.load_run(run, checkpoint="last").frames + 3 * BATCH
    command = [
        sys.executable,
        "-m",
        "graphrl",
        "train",
        *arguments,
        f"frames={frames}",
        "workers=0",
    ]
    subprocess.run(command, check=True, capture_output=True)
    metrics, expected = gr.load_run(run).metrics, list(range(BATCH, frames + 1, BATCH))
    for name in ("seconds", "train/loss", "train/epsilon"):
        if [at for at, _ in metrics[name]] != expected:
            raise RuntimeError(f"The rows of {name} are not one per batch: {metrics[name]}")
    return {"kills": kills, "in a save": in_save, "rows": len(expected)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(survives_kills(Path(scratch), kills=20))
