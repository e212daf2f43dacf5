"""How a call's work is spread over the multiprocessors. Needs no GPU."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sageattn256.backends.cuda.schedule import Work, schedule

AURAFLOW = Work(planes=24, blocks=840, keys=4_360, processors=132, most_pieces=200)


@st.composite
def works(draw):
    planes = draw(st.integers(1, 100))
    return Work(
        planes=planes,
        blocks=planes * draw(st.integers(1, 300)),
        keys=draw(st.integers(1, 10**4) | st.integers(1, 10**6)),
        processors=draw(st.integers(1, 200)),
        most_pieces=draw(st.integers(0, 2000)),
        uneven=draw(st.booleans()),
    )


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(works(), st.booleans())
def test_a_schedule_keeps_to_its_limits(work, may_overlap):
    found = schedule(work, may_overlap)
    assert found.split_blocks <= min(work.blocks, work.processors - 1)
    assert found.split_blocks * found.splits <= work.most_pieces
    assert (found.splits > 1) == (found.split_blocks > 0)
    assert found.staying <= may_overlap * work.processors // 3
    assert 1 <= found.early_planes <= (work.processors if found.staying else work.planes)
    assert (found.early_planes < work.planes) == (found.staying > 0)


@pytest.mark.parametrize(("blocks", "tail"), [(1, 1), (8, 8), (3 * 132 + 12, 12)])
def test_a_nearly_empty_wave_is_split_over_many_processors(blocks, tail):
    found = schedule(Work(1, blocks, 100_000, 132, 10**6), False)
    assert found.split_blocks == tail and 132 / 2 < tail * found.splits <= 132


@pytest.mark.parametrize(
    ("blocks", "keys", "uneven"),
    [
        pytest.param(2 * 132, 100_000, False, id="full waves"),
        pytest.param(2 * 132 - 1, 4096, False, id="a nearly full wave"),
        pytest.param(132 + 1, 100_000, True, id="no waves"),
        pytest.param(1, 600, False, id="few keys"),
    ],
)
def test_nothing_is_split_where_it_cannot_pay(blocks, keys, uneven):
    assert schedule(Work(1, blocks, keys, 132, 10**6, uneven), False).splits == 1


def test_the_pre_pass_takes_the_place_of_a_split_wave():
    assert schedule(AURAFLOW, False).splits > 1
    found = schedule(AURAFLOW, True)
    assert found.splits == 1 and found.staying > 0
    first_wave = AURAFLOW.processors - found.staying
    assert found.early_planes * AURAFLOW.blocks / AURAFLOW.planes >= first_wave


@pytest.mark.parametrize(
    "change",
    [
        pytest.param({"planes": 1}, id="one KV head"),
        pytest.param({"planes": 840}, id="few queries"),
        pytest.param({"keys": 512}, id="few keys"),
        pytest.param({"planes": 4, "blocks": 140}, id="little more than a wave"),
        pytest.param({"blocks": 6 * 132}, id="no room in the last wave"),
    ],
)
def test_nothing_overlaps_where_it_cannot_pay(change):
    assert schedule(replace(AURAFLOW, **change, most_pieces=0), True).staying == 0
