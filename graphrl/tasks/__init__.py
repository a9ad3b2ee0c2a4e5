"""Built-in problems, with a folder for each.

- ``env.py``: the env, with its state, features and rewards.
- ``reference.py``: what is independent of the env: the checker, the baselines and any expert. A run
  that imitates a baseline stores its import path, so the baselines must stay in this file.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
