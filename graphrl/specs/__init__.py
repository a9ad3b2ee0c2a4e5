"""What an env observes and does: graph, action and agent specs, and their parsed form."""

import warnings

import torch  # noqa: F401  (first, so that the warning filters which it adds are kept)

with warnings.catch_warnings():
    # PyG scripts a few helpers on import, and no user can do anything about that.
    warnings.filterwarnings("ignore", "`torch.jit.script` is (deprecated|not supported)")
    import torch_geometric  # noqa: F401
