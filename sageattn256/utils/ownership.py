"""Whether a tensor may be written over without anybody else seeing it."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from .overlap import Footprint, footprint, overlap, overlaps_itself
from .torch_private import storage_use_count


def alias(x: Tensor) -> Tensor:
    """The same elements in a tensor that, unlike a view, keeps no other tensor alive."""
    return x.detach()


def is_unshared(x: Tensor, aliases: Sequence[Tensor]) -> bool:
    """Whether nothing but `aliases`, of which `x` is one, refers to x's memory.

    Whoever can read memory holds a tensor or a storage of it, and torch counts both. The caller
    must have made each alias itself, and have handed none on.
    """
    storage = x.untyped_storage()
    if not storage.resizable() or (x.is_cpu and storage.is_shared()):
        return False  # the memory belongs to NumPy, a file or another process
    ours = sum(other.untyped_storage() is storage for other in aliases)
    del storage
    # What the counts include by themselves differs among releases of torch and Python.
    control = torch.empty(0, device="cpu")
    controls = [alias(control) for _ in range(ours - 1)]  # noqa: F841
    return _references(x) == _references(control)


def is_apart(x: Tensor, *others: Tensor) -> bool:
    """Whether each element of `x` has bytes of its own, which none of `others` has."""
    own = _footprint(x)
    return not overlaps_itself(own) and not any(
        overlap(own, _footprint(other), other.data_ptr() - x.data_ptr()) for other in others
    )


def _references(x: Tensor) -> tuple[int, int]:
    storage = x.untyped_storage()
    return storage_use_count(storage), sys.getrefcount(storage)


def _footprint(x: Tensor) -> Footprint:
    return footprint(x.shape, x.stride(), x.itemsize)
