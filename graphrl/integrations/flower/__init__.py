"""Federated training on Flower."""

import os

from graphrl.errors import needs

# Flower reads these on import, and the processes that we start inherit them.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")

with needs("flower"):
    import flwr  # noqa: F401
