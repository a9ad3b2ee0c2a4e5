"""An episode as a GIF."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema
from graphrl.envs.instances import give_in_turn, open_instances
from graphrl.envs.protocol import HasInnerEnv, HasPositions
from graphrl.envs.seeding import seeded
from graphrl.envs.vectors import bare_envs, vectorized
from graphrl.errors import InputError
from graphrl.inference.evaluation import (
    MakeEnv,
    act,
    play,
    require_playable,
    require_policy_fits,
    with_init,
)
from graphrl.plots.graphs import draw
from graphrl.policy.steps import PolicyLike, device_of, in_keys_of
from graphrl.storage.files import StrPath


@dataclass(frozen=True)
class Film:
    """The bytes of a GIF. As the value of a cell, it plays in a notebook."""

    gif: bytes = field(repr=False)

    def _repr_html_(self) -> str:
        return f'<img src="data:image/gif;base64,{base64.b64encode(self.gif).decode()}">'


def film(
    policy: PolicyLike,
    env: MakeEnv,
    path: StrPath | None = None,
    *,
    instance: object = None,
    seed: int = 0,
    greedy: bool | None = None,
    max_steps: int = 100,
) -> Film:
    """Film one episode, with the policy in eval mode.

    The pictures come from the env's ``render()``, or that of the env which it wraps, if that
    returns images. Else they show the graph and the chosen actions, as :func:`draw` does.

    Args:
        policy: a function or module that writes actions into a TensorDict.
        env: an env class, or a function that makes an env.
        path: the GIF to write, if any.
        instance: what the episode starts from, if the env takes instances.
        seed: seeds the env and the policy's draws.
        greedy: as in :func:`evaluate`.
        max_steps: the film ends after this many steps.

    Returns:
        The film, which shows in a notebook. Its ``gif`` has the bytes.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> gr.film(Swarm.baseline, Swarm, "swarm.gif", max_steps=2).gif[:3]
        b'GIF'
    """
    require_playable(policy, max_steps=max_steps)
    file = None if path is None else Path(path).expanduser()
    if file is not None and file.suffix.lower() != ".gif":
        raise InputError(f"An episode is saved as a GIF, so {path} must end in .gif.")
    if file is not None and not file.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {file.parent} for the film.")
    with seeded(seed, device_of(policy)), vectorized(env, 1) as vector:
        require_policy_fits(policy, EnvSchema.of(vector))
        if instance is not None:
            give_in_turn(vector, open_instances([instance], env, "instance").stream(0))
        first, *others = _pictures(policy, vector, seed, greedy, max_steps)
    written = io.BytesIO()
    first.save(written, "GIF", save_all=True, append_images=others, duration=200, loop=0)
    if file is not None:
        file.write_bytes(written.getvalue())
    return Film(written.getvalue())


def _pictures(
    policy: PolicyLike, vector: EnvBase, seed: int, greedy: bool | None, max_steps: int
) -> list[Image.Image]:
    bare, env = bare_envs(vector)[0], with_init(vector, in_keys_of(policy))
    env.set_seed(seed)
    start, figures = env.reset(), []
    render, images = _renderer(bare)

    def act_and_draw(step: TensorDictBase) -> TensorDictBase:
        step = act(policy, step, greedy=greedy)
        if not images:
            positions = bare.node_positions() if isinstance(bare, HasPositions) else None
            figures.append(draw(step, vector, positions=positions))
        return step

    once = torch.ones(1, dtype=torch.int64)
    with closing(play(env, act_and_draw, once, greedy=greedy, start=start)) as steps:
        for _ in islice(steps, max_steps):
            if images:
                images.append(_as_image(render()))
    return images or _with_one_view(figures)


def _renderer(env: EnvBase) -> tuple[Callable[[], Any], list[Image.Image]]:
    """The env's ``render`` and its first picture, or no picture if it gives none."""
    source: Any = env.inner_env() if isinstance(env, HasInnerEnv) else env
    if callable(getattr(type(env), "render", None)):
        source = env
    elif source is env:
        return list, []
    mode = getattr(source, "render_mode", "rgb_array")
    if mode is None and "rgb_array" in getattr(source, "metadata", {}).get("render_modes", ()):
        getattr(source, "unwrapped", source).render_mode = "rgb_array"
        with suppress(Exception):  # nobody asked for this renderer, which may need a display
            return source.render, [_as_image(source.render())]
    elif (
        mode == "rgb_array" and hasattr(source, "render") and (first := source.render()) is not None
    ):
        return source.render, [_as_image(first)]
    return list, []


def _as_image(picture: Any) -> Image.Image:
    pixels = np.asarray(picture)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "biuf":
        raise TypeError(
            f"render() must return an image or an array of pixels, got {picture!r:.60}."
        )
    if pixels.dtype.kind in "bf" and pixels.max(initial=0) <= 1:
        pixels = 255 * pixels
    return Image.fromarray(pixels.astype(np.uint8)).convert("RGB")


def _with_one_view(figures: list[Figure]) -> list[Image.Image]:
    """So that what stands still in the env stands still in the film."""
    views = np.array([figure.axes[0].axis() for figure in figures])
    low, high, images = views.min(0), views.max(0), []
    for number, figure in enumerate(figures):
        figure.axes[0].set(xlim=(low[0], high[1]), ylim=(low[2], high[3]), title=f"step {number}")
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        images.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    return images
