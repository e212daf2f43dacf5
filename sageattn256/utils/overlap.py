"""Whether strided tensors share a byte of memory, from their shapes, strides and addresses.

Address ranges cannot tell: the Q, K and V of a fused projection lie between one another.
"""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple


class Footprint(NamedTuple):
    """The bytes that a tensor's elements take, counted from its first one."""

    axes: tuple[tuple[int, int], ...]  # the stride in bytes and the last index, if that is not 0
    itemsize: int
    span: int  # up to the end of the last element; 0 if there is none


@lru_cache(maxsize=1024)
def footprint(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Footprint:
    if 0 in shape:
        return Footprint((), itemsize, 0)
    sides = zip(strides, shape, strict=True)
    axes = tuple((stride * itemsize, size - 1) for stride, size in sides if size > 1)
    return Footprint(axes, itemsize, sum(stride * last for stride, last in axes) + itemsize)


def overlap(a: Footprint, b: Footprint, distance: int) -> bool:
    """Whether two tensors share a byte, if `b` starts `distance` bytes after `a`."""
    if not (a.span and b.span and -b.span < distance < a.span):
        return False
    # With b's indices counted back from its last element, the offsets of both add up.
    end = distance + b.span
    return _some_offset_in(end - a.itemsize - b.itemsize + 1, end - 1, a.axes + b.axes)


@lru_cache(maxsize=1024)
def overlaps_itself(x: Footprint) -> bool:
    """Whether two elements have one address. Each axis is tried as the first where they differ."""
    for axis, (stride, last) in enumerate(x.axes):
        later = x.axes[axis + 1 :]
        target = sum(step * count for step, count in later) - stride
        if _some_offset_in(target, target, ((stride, last - 1), *later, *later)):
            return True
    return False


@lru_cache(maxsize=1024)
def _some_offset_in(low: int, high: int, axes: tuple[tuple[int, int], ...]) -> bool:
    """Whether some indices along these axes give an offset from `low` to `high`, both included.

    The search takes the longest stride first. Views of a dense tensor leave it few choices.
    """
    merged: Counter[int] = Counter()
    for stride, last in axes:
        merged[stride] += last
    ordered = sorted((axis for axis in merged.items() if all(axis)), reverse=True)

    def search(low: int, high: int, axes: list[tuple[int, int]]) -> bool:
        if not axes:
            return low <= 0 <= high
        if high % math.gcd(*(stride for stride, _ in axes)) > high - low:
            return False
        (stride, last), *rest = axes
        reach = sum(step * count for step, count in rest)
        indices = range(max(0, -((reach - low) // stride)), min(last, high // stride) + 1)
        return any(search(low - i * stride, high - i * stride, rest) for i in indices)

    return search(low, high, ordered)
