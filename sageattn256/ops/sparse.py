"""`block_mask`, `density` and `max_error`: from `sageattn`'s arguments to the operator's."""

from numbers import Integral, Real
from typing import Any

from torch import SymInt, Tensor

from ..errors import UnsupportedError

BLOCK_SIZE = (128, 128)
_SMALLEST_TILE = 64  # the kernels skip whole tiles, so those must divide the blocks


def check_sparse(
    block_mask: Any, block_size: Any, density: Any, max_error: Any, dense_tokens: Any
) -> dict[str, Any]:
    """The fields of `Arguments` for a sparse call, and none for a dense one."""
    block_size = _block_size(block_size)
    if block_mask is None and block_size != BLOCK_SIZE:
        raise ValueError(f"block_size={block_size} describes a block_mask, but there is none")
    if density is None and max_error is None and dense_tokens is not None:
        raise ValueError(f"dense_tokens={dense_tokens} needs a density or a max_error")
    density, max_error = check_selection(density, max_error)
    start, stop = (0, 0) if dense_tokens is None else span_of(dense_tokens)
    if block_mask is None:
        if density is None and max_error is None:
            return {}
        return dict(density=density, max_error=max_error, dense_start=start, dense_stop=stop)
    if not isinstance(block_mask, Tensor):
        raise TypeError(f"block_mask must be a tensor, got {block_mask!r}")
    if given := shown_selection(density, max_error):
        raise ValueError(f"{given} chooses its own blocks, so it takes no block_mask")
    if dense_tokens is not None:
        raise ValueError(f"dense_tokens={dense_tokens} does not change a block_mask: set it there")
    return {"block_mask": block_mask, "block_q": block_size[0], "block_k": block_size[1]}


def check_selection(density: Any, max_error: Any = None) -> tuple[float | None, float | None]:
    """Both as floats, of which at most one is set. A density of 1 is dense, and becomes None."""
    for name, value in (("density", density), ("max_error", max_error)):
        if value is not None and (not isinstance(value, Real) or isinstance(value, bool)):
            raise TypeError(f"{name} must be a number, got {value!r}")
    if max_error is None:
        if density is not None and not 0 < float(density) <= 1:
            raise ValueError(f"density must be above 0 and at most 1, got {density!r}")
        return None if density is None or density == 1 else float(density), None
    if not 0 < float(max_error) < 1:
        raise ValueError(
            f"max_error must be above 0 and below 1, as in 0.03 for 3%; got {max_error!r}"
        )
    if density is not None:
        raise ValueError(
            f"max_error={max_error} finds each head's density, so density={density} would do "
            "nothing; pass one or the other"
        )
    return None, float(max_error)


def shown_selection(density: float | None, max_error: float | None) -> str:
    """The argument that makes a call choose its own blocks, for a message. Empty if none does."""
    if max_error is not None:
        return f"max_error={max_error}"
    return "" if density is None else f"density={density}"


def _block_size(value: Any) -> tuple[int, int]:
    sides = (value, value) if isinstance(value, Integral) else value
    is_pair = isinstance(sides, (tuple, list)) and len(sides) == 2
    if not is_pair or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise ValueError(f"block_size must be a positive integer or a pair of them, got {value!r}")
    if sides[0] % _SMALLEST_TILE or sides[1] % _SMALLEST_TILE:
        raise UnsupportedError(
            f"block_size must be a multiple of {_SMALLEST_TILE} on both sides, got {value!r}; "
            "pass other masks as attn_mask",
            "unsupported block size",
        )
    return int(sides[0]), int(sides[1])


def span_of(tokens: Any) -> tuple[int | None, int | None]:
    if not isinstance(tokens, slice) or tokens.step not in (None, 1):
        raise ValueError(f"dense_tokens must be a slice without a step, got {tokens!r}")
    for end in (tokens.start, tokens.stop):
        if end is not None and not isinstance(end, (Integral, SymInt)):
            raise TypeError(f"dense_tokens must be a slice of integers, got {tokens!r}")
    return tokens.start, tokens.stop
