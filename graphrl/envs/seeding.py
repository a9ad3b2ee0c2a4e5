"""Seeds for envs, and the global generators that envs and policies may draw from."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

SEED_LIMIT = 2**31
"""Simulators such as SUMO take a seed as a signed 32-bit number."""


def evaluation_seed(seed: int, episode: int) -> int:
    """The seed of an evaluation's episode. The spawn key keeps it apart from training's."""
    sequence = np.random.SeedSequence(seed, spawn_key=(episode,))
    return int(sequence.generate_state(1)[0]) % SEED_LIMIT


def spawn_seeds(seed: int | None, count: int) -> list[int]:
    """Seeds for several envs, or for several processes of one training."""
    return (np.random.SeedSequence(seed).generate_state(count) % SEED_LIMIT).tolist()


def seed_host(seed: int) -> None:
    """Seed Python's and NumPy's global generators, and torch's on the CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


class OwnGenerators:
    """A private state of the host's global generators, which is in use within a ``with`` block."""

    def __init__(self) -> None:
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        self._numpy: np.random.BitGenerator = np.random.MT19937(0)

    def _swap(self, *error: object) -> None:
        """NumPy's generator is swapped whole, as copying its state would take 0.1 ms."""
        outer = random.getstate(), get_bit_generator(), torch.get_rng_state()
        random.setstate(self._python)
        set_bit_generator(self._numpy)
        torch.set_rng_state(self._torch)
        self._python, self._numpy, self._torch = outer

    __enter__ = __exit__ = _swap


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of the host and of ``device``, and put them back afterwards."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if device is not None and device.type != "cpu":
            count = torch.get_device_module(device).device_count()
            restore.enter_context(torch.random.fork_rng(range(count), device_type=device.type))
            torch.manual_seed(seed)
        seed_host(seed)
        yield
