"""Built-in problems. Each has an env, its instances, and an independent reference."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
