"""An episode as a GIF."""

from __future__ import annotations

from itertools import islice
from pathlib import Path

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from tensordict import TensorDictBase

from graphrl.envs.hooks import HasPositions
from graphrl.envs.vectorize import bare_envs, vectorized
from graphrl.errors import InputError
from graphrl.inference.play import MakeEnv, Policy, in_keys_of, play, with_init
from graphrl.plots.graphs import draw

MOST_FRAMES = 100


def film(policy: Policy, make_env: MakeEnv, path: Path, seed: int) -> None:
    """Save the first steps of one greedy episode."""
    if path.suffix.lower() != ".gif":
        raise InputError(f"An episode is saved as a GIF, so {path} must end in .gif.")
    figures = []
    with vectorized(make_env, 1) as vector:
        shown = bare_envs(vector)[0]

        def acting(step: TensorDictBase) -> TensorDictBase:
            step = policy(step)
            positions = shown.node_positions() if isinstance(shown, HasPositions) else None
            figures.append(draw(step, vector, positions=positions))
            return step

        env = with_init(vector, in_keys_of(policy))
        env.set_seed(seed)
        steps = play(env, acting, torch.ones(1, dtype=torch.int64), greedy=True)
        for _ in islice(steps, MOST_FRAMES):
            pass
    # One view for all frames, so that what stands still in the env stands still in the film.
    views = np.array([figure.axes[0].axis() for figure in figures])
    low, high, images = views.min(0), views.max(0), []
    for number, figure in enumerate(figures):
        figure.axes[0].set(xlim=(low[0], high[1]), ylim=(low[2], high[3]), title=f"step {number}")
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        images.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    images[0].save(path, save_all=True, append_images=images[1:], duration=200, loop=0)
