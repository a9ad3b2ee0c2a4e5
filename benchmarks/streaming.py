"""A million steps from rollout files, through PyG's DataLoader with workers."""

import tempfile
import time
from pathlib import Path

import psutil
from torch.utils.data import ConcatDataset
from torch_geometric.loader import DataLoader

import graphrl as gr
from graphrl.tasks import VertexCover

FILES, ENVS, STEPS = 20, 500, 100


def _megabytes_in_memory() -> float:
    """Of this process and its workers. The system can drop mapped pages, so they do not count."""
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(info.rss - info.shared for info in (p.memory_info() for p in processes)) / 1e6


def streaming(device: str) -> None:
    env = VertexCover(nodes=(30, 50), num_envs=ENVS)
    env.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.safetensors") for number in range(FILES)]
        for file in files:
            gr.save_rollout(file, env.rollout(STEPS, break_when_any_done=False), env)
        print(f"{sum(file.stat().st_size for file in files) / 1e6:,.0f} MB on disk")
        for count in (FILES // 10, FILES):
            dataset = ConcatDataset([gr.RolloutDataset(file) for file in files[:count]])
            loader = DataLoader(
                dataset, 256, shuffle=True, num_workers=2, multiprocessing_context="spawn"
            )
            started, seen, peak = time.monotonic(), 0, 0.0
            for batch in loader:
                seen += batch.num_graphs
                if seen % 2560 == 0:
                    peak = max(peak, _megabytes_in_memory())
            speed = seen / (time.monotonic() - started)
            print(f"{seen:,} steps: {speed:,.0f} a second, at most {peak:,.0f} MB in 3 processes")
