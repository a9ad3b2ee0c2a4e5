"""PettingZoo envs as graph envs, and the other way."""

from graphrl.errors import needs

with needs("pettingzoo"):
    import pettingzoo  # noqa: F401
