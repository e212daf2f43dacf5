import random
from itertools import product

from sageattn256.utils.overlap import footprint, overlap, overlaps_itself


def random_layout(draw):
    rank = draw.randint(0, 4)
    shape = tuple(draw.choice((0, *4 * (1, 2, 3, 4))) for _ in range(rank))
    return shape, tuple(draw.randint(0, 24) for _ in range(rank)), draw.choice((1, 2, 4))


def every_byte(shape, strides, itemsize):
    offsets = (sum(map(int.__mul__, index, strides)) for index in product(*map(range, shape)))
    return [offset * itemsize + byte for offset in offsets for byte in range(itemsize)]


def test_overlap_agrees_with_listing_every_byte():
    draw, outcomes = random.Random(0), set()
    for _ in range(5000):
        a, b, distance = random_layout(draw), random_layout(draw), draw.randint(-60, 60)
        own = every_byte(*a)
        shared = not set(own).isdisjoint(distance + byte for byte in every_byte(*b))
        repeated = len(set(own)) < len(own)
        assert overlap(footprint(*a), footprint(*b), distance) == shared, (a, b, distance)
        assert overlaps_itself(footprint(*a)) == repeated, a
        outcomes.add((shared, repeated))
    assert len(outcomes) == 4


def test_the_parts_of_a_huge_fused_projection_are_told_apart():
    heads, tokens, width = 56, 2**30, 128
    part = footprint((2, heads, tokens, width), (3 * tokens * 7168, width, 3 * 7168, 1), 2)
    assert not overlaps_itself(part)
    assert [overlap(part, part, 2 * n) for n in (7167, 7168, 2 * 7168, 2 * 7168 + 1)] == [
        True,
        False,
        False,
        True,
    ]
