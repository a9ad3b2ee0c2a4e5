"""Traffic lights on the SUMO simulator."""

import lazy_loader

# On demand, since a simulator's helper process imports this package and needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"env": ["Traffic"]})
