"""Dtypes, layouts, strides and alignment."""

import pytest
import torch
from support import (
    assert_close,
    assert_same_bits,
    every_backend,
    every_width,
    normal,
    qkv,
    shifted,
)

from sageattn256 import sageattn

pytestmark = every_backend


@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(torch.float16, 64), (torch.float32, 64), (torch.float32, 256)], ids=str
)
def test_output_has_the_dtype_of_the_inputs(backend, dtype, head_dim):
    backend.check(*qkv(head_dim=head_dim, dtype=dtype))


def test_mixed_dtypes_give_the_dtype_of_q(backend):
    q, k, v = qkv(dtype=torch.float32)
    backend.check(q.half(), k, v.bfloat16())


def test_values_beyond_the_dtype_of_q_saturate(backend):
    q, k, v = qkv(dtype=torch.float32)
    out = backend.attend(q.half(), k, (v + 1e6).bfloat16())
    assert (out == torch.finfo(torch.float16).max).all()


def test_nhd_gives_an_nhd_output_and_an_hnd_lse(backend):
    tensors = qkv(batch=2, heads=4, kv_heads=2)
    out, lse = backend.attend(*tensors, return_lse=True)
    nhd = [x.transpose(1, 2).contiguous() for x in tensors]
    out_nhd, lse_nhd = backend.attend(*nhd, tensor_layout="NHD", return_lse=True)
    assert out_nhd.is_contiguous()
    assert_close(out_nhd.transpose(1, 2), backend.exact(*tensors))
    assert_close(out_nhd.transpose(1, 2), out, 0.005)
    torch.testing.assert_close(lse_nhd, lse, atol=0.01, rtol=0)


@every_width
def test_views_of_a_fused_projection_give_an_output_whose_heads_merge_freely(backend, head_dim):
    q, k, v = normal(2, 210, 3, 3, head_dim).permute(2, 0, 3, 1, 4)
    assert backend.check(q, k, v).transpose(1, 2).is_contiguous()


def among_nans(x, before, after):
    """`x` as a window into a larger tensor. `before` and `after` pad its last two axes."""
    padded = torch.nn.functional.pad(x, (before, after, before, after), value=torch.nan)
    return padded[..., before : before + x.shape[-2], before : before + x.shape[-1]]


FORMS = {
    "window": lambda x: among_nans(x, 8, 16),
    "window with odd strides": lambda x: among_nans(x, 0, 3),
    "misaligned": shifted,
    "aligned to 8 bytes": lambda x: shifted(x, 4),
    "channels first": lambda x: x.mT.contiguous().mT,
    "every other channel": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "every other token": lambda x: x.repeat_interleave(2, -2)[..., ::2, :],
    "batch inside heads": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_strides_are_read_in_place(backend, form):
    backend.check(*map(FORMS[form], qkv(head_dim=40, batch=2)))


def test_alignment_is_judged_on_every_call(backend):
    q, k, v = qkv()
    for tensors in [(q, k, v), (shifted(q), k, v), (q, shifted(k), v), (q, k, shifted(v))]:
        backend.check(*tensors)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "heads", "tokens"])
def test_expanded_tensors_work(backend, axis):
    q, k, v = qkv(batch=2, heads=3)
    q_again, k_again, v_again = (x.narrow(axis, 0, 1).expand_as(x) for x in (q, k, v))
    backend.check(q_again, k, v)
    backend.check(q, k_again, v_again)


def test_one_tensor_may_be_q_k_and_v(backend):
    x = normal(1, 2, 200, 64) / 2
    backend.check(x, x, x)


def test_inputs_are_left_unchanged(backend):
    tensors = [backend.put(x + 1) for x in qkv()]
    copies = [x.clone() for x in tensors]
    sageattn(*tensors, backend=backend.name)
    for x, copy in zip(tensors, copies, strict=True):
        assert_same_bits(x, copy)
