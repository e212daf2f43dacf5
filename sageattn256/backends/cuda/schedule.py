"""How many blocks of queries to split by their keys, so that the last wave fills the GPU."""

from typing import NamedTuple

# Costs, in the time that one multiprocessor takes for 128 keys.
_START_OF_ITEM = 2.0
_MERGE_KERNEL = 3.0
_MERGE_OF_PIECE = 0.04
_FEWEST_KEYS = 512  # in a piece


class Schedule(NamedTuple):
    whole: int  # items that keep all their keys
    splits: int  # pieces for each of the others
    pieces: int


def schedule(blocks: int, keys: int, processors: int, uneven: bool, most_pieces: int) -> Schedule:
    """`uneven` blocks, as under a causal mask, end at different times and form no waves."""
    tail = blocks if blocks < processors else 0 if uneven else blocks % processors

    def cost(splits: int) -> float:
        waves = -(-tail * splits // processors)
        merge = _MERGE_KERNEL + _MERGE_OF_PIECE * tail * splits if splits > 1 else 0
        return waves * (keys / 128 / splits + _START_OF_ITEM) + merge

    most = min(processors, keys // _FEWEST_KEYS, most_pieces // max(tail, 1))
    splits = min(range(1, max(most, 1) + 1), key=cost)
    if splits == 1:
        return Schedule(blocks, 1, 0)
    return Schedule(blocks - tail, splits, tail * splits)
