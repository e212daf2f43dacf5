"""Random shapes, strides, dtypes and masks against float64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import HARD, additive, assert_close, assert_same_bits, coin, every_backend, normal

pytestmark = every_backend
seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)

# The dtype, the mask's dtype and causality: the mixes whose kernels other tests compile too.
KINDS = [
    (torch.bfloat16, None, False),
    (torch.bfloat16, None, True),
    (torch.bfloat16, torch.bool, False),
    (torch.bfloat16, torch.bool, True),
    (torch.bfloat16, torch.bfloat16, False),
    (torch.bfloat16, torch.float32, False),
    (torch.float16, None, False),
    (torch.float32, None, False),
]
lengths = st.integers(1, 300) | st.sampled_from([31, 32, 33, 64, 127, 128, 129, 192, 193, 256, 257])


@st.composite
def strided(draw, x, step):
    """`x` with its leading axes in any order in memory, and gaps of a multiple of `step`."""
    order = [*draw(st.permutations(range(3))), 3]
    gaps = [draw(st.integers(0, 1)) for _ in range(3)] + [step * draw(st.integers(0, 2))]
    filler = torch.nan if x.is_floating_point() else True
    room = x.new_full([x.shape[axis] + gaps[axis] for axis in order], filler)
    window = tuple(slice(gap, None) for gap in gaps)
    return room.movedim((0, 1, 2, 3), order)[window].copy_(x)


@st.composite
def calls(draw, dtype, mask_dtype, is_causal):
    torch.manual_seed(draw(st.integers(0, 1000)))
    batch, kv_heads, group = (draw(st.integers(1, most)) for most in (2, 2, 3))
    queries, keys, head_dim = draw(lengths), draw(lengths), 16 * draw(st.integers(2, 4))
    q = normal(batch, kv_heads * group, queries, head_dim, dtype=dtype)
    k, v = normal(2, batch, kv_heads, keys, head_dim, dtype=dtype)
    k = k + draw(st.sampled_from([0, 10]))
    v = (v + draw(st.sampled_from([0, 1]))) * draw(st.sampled_from([1, 1e-3, 1e3]))
    mask = None
    if mask_dtype is not None:
        shape = [draw(st.sampled_from([n, 1])) for n in (*q.shape[:3], keys)]
        mask = coin(*shape, chance=draw(st.sampled_from([0.7, 0.1, 1.0])))
        if mask_dtype != torch.bool:
            mask = additive(mask, mask_dtype) + normal(*shape, dtype=mask_dtype)
        mask = draw(strided(mask, 1))
    sm_scale = draw(st.sampled_from([None, 0.05, -0.1]))
    tensors = [draw(strided(x, 16)) for x in (q, k, v)]
    return tensors, {"attn_mask": mask, "is_causal": is_causal, "sm_scale": sm_scale}


@pytest.mark.parametrize("kind", KINDS, ids=str)
@settings(seeded, max_examples=12)
@given(data=st.data())
def test_any_call_is_close_to_float64(backend, kind, data):
    tensors, options = data.draw(calls(*kind))
    backend.check(*tensors, HARD, **options)


@pytest.mark.parametrize("is_causal", [False, True])
@settings(seeded, max_examples=10)
@given(data=st.data())
def test_keys_that_the_mask_hides_from_every_query_never_matter(backend, is_causal, data):
    (q, k, v), options = data.draw(calls(torch.bfloat16, torch.bool, is_causal))
    keep = options["attn_mask"].expand(*q.shape[:3], k.shape[2])
    unseen = ~keep.reshape(*k.shape[:2], -1, k.shape[2]).any(2)
    clean = backend.attend(q, k, v, **options)
    k[unseen] = v[unseen] = torch.nan
    assert_same_bits(backend.attend(q, k, v, **options), clean)


@settings(seeded, max_examples=20)
@given(call=calls(*KINDS[0]) | calls(*KINDS[1]), power=st.integers(-40, 40))
def test_powers_of_two_move_freely_between_q_and_k_and_through_v(backend, call, power):
    (q, k, v), options = call
    gain = 2.0**power
    out = backend.attend(q * gain, k / gain, v * gain, **options)
    assert_close(out / gain, backend.exact(q, k, v, **options), HARD)
