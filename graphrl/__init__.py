"""Graph-valued envs, PyG batches and GNN policies for TorchRL."""

import warnings

import lazy_loader

from graphrl.errors import MissingExtraError

__version__ = "0.1.0"

# PyG scripts a few helpers on import, and no user can do anything about that.
warnings.filterwarnings("ignore", "`torch.jit.script` is (deprecated|not supported)")

# The names in __init__.pyi load on first use, so that `graphrl --help` does not wait for torch.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    try:
        return _load(name)
    except MissingExtraError:
        # It is raised again at the call, so that help() and `import *` work without the extra.
        return lambda *args, **kwargs: _load(name)(*args, **kwargs)
