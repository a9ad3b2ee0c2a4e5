"""Gymnasium envs as graph envs, and the other way."""

from graphrl.errors import needs

with needs("gymnasium"):
    import gymnasium  # noqa: F401
