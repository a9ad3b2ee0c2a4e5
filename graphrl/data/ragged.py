"""``torch.save`` of packed steps has named this."""

from graphrl.ragged.tensor import _unpickle

__all__ = ["_unpickle"]
