"""An episode as a GIF."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from graphrl.envs.base import base_of, close
from graphrl.envs.vector import vectorize
from graphrl.inference.evaluation import with_init
from graphrl.inference.play import Policy, play
from graphrl.plots.graphs import draw

MOST_FRAMES = 100


def film(policy: Policy, make_env: Callable[..., Any], path: Path, seed: int) -> None:
    """Save the first steps of one greedy episode."""
    if path.suffix.lower() != ".gif":
        raise ValueError(f"An episode is saved as a GIF, so {path} must end in .gif.")
    vector = vectorize(make_env, 1)
    shown = base_of(getattr(base_of(vector), "envs", [vector])[0])
    places = getattr(shown, "_node_positions", lambda: None)
    figures = []

    def acting(step: Any) -> Any:
        step = policy(step)
        figures.append(draw(step, vector, positions=places()))
        return step

    try:
        env = with_init(vector, getattr(policy, "in_keys", ()))
        env.set_seed(seed)
        for _ in islice(
            play(env, acting, torch.ones(1, dtype=torch.int64), greedy=True), MOST_FRAMES
        ):
            pass
    finally:
        close(vector)
    # One view for all frames, so that what stands still in the env stands still in the film.
    views = np.array([figure.axes[0].axis() for figure in figures])
    low, high, images = views.min(0), views.max(0), []
    for number, figure in enumerate(figures):
        figure.axes[0].set(xlim=(low[0], high[1]), ylim=(low[2], high[3]), title=f"step {number}")
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        images.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    images[0].save(path, save_all=True, append_images=images[1:], duration=200, loop=0)
