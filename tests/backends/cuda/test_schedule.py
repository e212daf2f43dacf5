"""How a call's work is spread over the SMs. Needs no GPU."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sageattn256.backends.cuda.schedule import Work, schedule
from sageattn256.core.recipe import HEAD_DIMS

AURAFLOW = Work(kv_heads=24, blocks=840, keys=4_360, head_dim=256, sms=132, most_splits=200)
FLUX = Work(kv_heads=24, blocks=576, keys=4_608, head_dim=128, sms=132, most_splits=140)


@st.composite
def works(draw):
    kv_heads = draw(st.integers(1, 100))
    return Work(
        kv_heads=kv_heads,
        blocks=kv_heads * draw(st.integers(1, 300)),
        keys=draw(st.integers(1, 10**4) | st.integers(1, 10**6)),
        head_dim=draw(st.sampled_from(HEAD_DIMS)),
        sms=draw(st.integers(1, 200)),
        most_splits=draw(st.integers(0, 2000)),
        uneven=draw(st.booleans()),
    )


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(works(), st.booleans())
def test_a_schedule_keeps_to_its_limits(work, may_overlap):
    found = schedule(work, may_overlap)
    assert found.split_blocks <= min(work.blocks, work.sms - 1)
    assert found.split_blocks * found.splits <= work.most_splits
    assert (found.splits > 1) == (found.split_blocks > 0)
    assert found.prepass_sms <= may_overlap * work.sms // 3
    assert 1 <= found.early_heads <= (work.sms if found.prepass_sms else work.kv_heads)
    assert (found.early_heads < work.kv_heads) == (found.prepass_sms > 0)


@pytest.mark.parametrize(("blocks", "tail"), [(1, 1), (8, 8), (3 * 132 + 12, 12)])
def test_a_nearly_empty_wave_is_split_over_many_sms(blocks, tail):
    found = schedule(Work(1, blocks, 100_000, 256, 132, 10**6), False)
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
    assert schedule(Work(1, blocks, keys, 256, 132, 10**6, uneven), False).splits == 1


@pytest.mark.parametrize("work", [AURAFLOW, FLUX], ids=["AuraFlow", "Flux"])
def test_the_pre_pass_takes_the_place_of_a_split_wave(work):
    assert schedule(work, False).splits > 1
    found = schedule(work, True)
    assert found.splits == 1 and found.prepass_sms > 0
    first_wave = work.sms - found.prepass_sms
    assert found.early_heads * work.blocks / work.kv_heads >= first_wave


@pytest.mark.parametrize(
    "change",
    [
        pytest.param({"kv_heads": 1}, id="one KV head"),
        pytest.param({"kv_heads": 840}, id="few queries"),
        pytest.param({"keys": 512}, id="few keys"),
        pytest.param({"kv_heads": 4, "blocks": 140}, id="little more than a wave"),
        pytest.param({"blocks": 6 * 132}, id="no room in the last wave"),
    ],
)
def test_nothing_overlaps_where_it_cannot_pay(change):
    assert schedule(replace(AURAFLOW, **change, most_splits=0), True).prepass_sms == 0
