"""Traffic lights on the SUMO simulator."""

from typing import Any


def __getattr__(name: str) -> Any:
    # On demand, since a simulator's helper process imports this package and needs no torch.
    if name != "Traffic":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from graphrl.integrations.traffic.env import Traffic

    return Traffic
