"""Agent ids as int64."""

from __future__ import annotations

import hashlib
from numbers import Integral

AgentId = int | str

EMPTY = -1


def encode_id(agent: AgentId) -> int:
    """A non-negative int is itself. A string gets a number below -1, the same in every process."""
    if isinstance(agent, str):
        digest = hashlib.blake2b(agent.encode(), digest_size=8).digest()
        return -2 - (int.from_bytes(digest, "little") >> 2)
    if isinstance(agent, Integral) and not isinstance(agent, bool) and 0 <= agent < 2**63:
        return int(agent)
    raise ValueError(f"An agent id must be a string or a non-negative int, got {agent!r}.")
