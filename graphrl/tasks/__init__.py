"""Built-in problems. The folder of each has the same files.

- ``env.py``: the env, with its actions and rewards.
- ``instances.py``: random instances, and the checks and file formats for a user's.
- ``reference.py``: what is independent of the env: the checker, the baselines and any expert.
- ``state.py``, where the env would be long: the state of a batch, and the features that show it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
