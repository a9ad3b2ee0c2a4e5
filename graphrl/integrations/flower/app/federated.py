"""The Flower app. Its code is in the graphrl that each machine has installed."""

from graphrl.integrations.flower.client import client
from graphrl.integrations.flower.server import server

__all__ = ["client", "server"]
