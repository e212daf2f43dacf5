"""What the tests of attention share: the backends, their inputs, and the float64 judge.

Tests build their tensors on the CPU, so every backend sees the same numbers. On a GPU each new
mix of padded head_dim, precision, dtypes, mask dtype, causality and alignment compiles a kernel,
so tests keep to bfloat16 at head_dim 64 unless they are about something else.
"""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from unittest import mock

import pytest
import torch

from sageattn256 import UnsupportedError, backends, sageattn
from sageattn256.backends.cuda import forward as cuda_forward
from sageattn256.backends.cuda.schedule import Schedule
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.ops import forward

WIDTHS = (64, 128, 256)

# The largest relative error of the default precision.
ORDINARY = 0.018  # Gaussian data
HARD = 0.025  # outliers and uneven masks
CONSTANT = 0.005  # the answer is nearly V's mean, so only the output's own rounding is left
ROW_SLACK = 4  # one row may be this many times further off than the whole
LSE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        if self.name == "reference":
            return torch.device("cpu")
        if self.name == "triton":
            pytest.importorskip("triton")
        device = torch.device("cuda", 0)
        self.require(device)
        return device

    def require(self, device, **options):
        """Skip where the hardware lacks something. A broken setup is a failure."""
        try:
            backends.select(device, self.name, **options)
        except UnsupportedError as lacking:
            pytest.skip(str(lacking))

    def put(self, x):
        """A tensor on this backend's device, with its strides and its offset in the storage."""
        if not torch.is_tensor(x) or x.device == self.device:
            return x
        storage = x.new_empty(0).set_(x.untyped_storage()).to(self.device)
        return storage.as_strided(x.shape, x.stride(), x.storage_offset())

    def call(self, function, *arguments, **options):
        """Run `function` on this backend, and bring its results to the CPU."""
        options = {name: self.put(x) for name, x in options.items()}
        result = function(*map(self.put, arguments), backend=self.name, **options)
        return result.cpu() if torch.is_tensor(result) else tuple(x.cpu() for x in result)

    def attend(self, q, k, v, **options):
        return self.call(sageattn, q, k, v, **options)

    def exact(self, q, k, v, **options):
        meaning = {name: self.put(options[name]) for name in _MEANING if name in options}
        return exact_attention(*map(self.put, (q, k, v)), **meaning).cpu()

    def check(self, q, k, v, limit=ORDINARY, **options):
        """Attend over HND tensors, judge the output against float64, and return it."""
        out = self.attend(q, k, v, **options)
        assert out.dtype == q.dtype
        assert_close(out, self.exact(q, k, v, **options), limit)
        return out

    def check_lse(self, q, k, v, limit=ORDINARY, **options):
        """`check`, for the log-sum-exp too."""
        out, lse = self.attend(q, k, v, return_lse=True, **options)
        assert_close(out, self.exact(q, k, v, **options), limit)
        expected = exact_lse(q, k, **options).float()
        torch.testing.assert_close(lse, expected, atol=LSE_TOLERANCE, rtol=0)


_MEANING = ("is_causal", "sm_scale", "attn_mask")


def marks_of(name):
    return () if name == "reference" else pytest.mark.gpu


def on_backends(*names):
    """Run a test once for each of these backends, which it gets as `backend`."""
    each = [pytest.param(Backend(name), id=name, marks=marks_of(name)) for name in names]
    return pytest.mark.parametrize("backend", each)


KERNELS = ("hopper", "mma", "triton")
every_backend = on_backends("reference", *KERNELS)
every_kernel = on_backends(*KERNELS)
every_width = pytest.mark.parametrize("head_dim", WIDTHS, ids="d{}".format)


def emptied(cached):
    """The same function with a cache of its own, to patch in for the length of a test."""
    return cache(cached.__wrapped__)


@contextmanager
def quantizing(early_heads, prepass_sms):
    """Whatever a call's size, `prepass_sms` SMs quantize all but the first KV heads."""
    forced = mock.patch.object(
        cuda_forward, "schedule", lambda *_: Schedule(0, 0, 1, early_heads, prepass_sms)
    )
    unchecked = mock.patch.dict("os.environ", SAGEATTN256_SELF_CHECK="0")  # its calls are smaller
    with forced, unchecked, mock.patch.object(forward, "_prepared", emptied(forward._prepared)):
        yield


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def qkv(queries=150, keys=333, head_dim=64, *, batch=1, heads=2, kv_heads=None, **options):
    """Gaussian HND tensors, by default with ragged last tiles."""
    q = normal(batch, heads, queries, head_dim, **options)
    k, v = (normal(batch, kv_heads or heads, keys, head_dim, **options) for _ in range(2))
    return q, k, v


def coin(*shape, chance=0.7):
    """A bool mask that is True with the probability `chance`."""
    return torch.rand(shape) < chance


def additive(keep, dtype=torch.bfloat16, hidden=-math.inf):
    return torch.zeros(keep.shape, dtype=dtype).masked_fill(~keep, hidden)


def shifted(x, elements=1):
    """A dense copy that starts `elements` past an aligned address, with garbage around it."""
    filler = math.nan if x.is_floating_point() else True
    storage = x.new_full((x.numel() + 2 * elements,), filler)
    return storage[elements : elements + x.numel()].view(x.shape).copy_(x)


def exact_lse(q, k, is_causal=False, sm_scale=None, attn_mask=None):
    k = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    logits = q.double() @ k.mT * (q.shape[-1] ** -0.5 if sm_scale is None else sm_scale)
    if attn_mask is not None:
        logits += additive(attn_mask) if attn_mask.dtype == torch.bool else attn_mask
    if is_causal:
        logits += additive(torch.ones(logits.shape[-2:], dtype=torch.bool).tril())
    return logits.logsumexp(-1)


def assert_close(out, expected, limit=ORDINARY):
    """Bound the error of the whole and of each row, since one wrong row hides among many."""
    assert out.shape == expected.shape
    broken = ~out.isfinite().all(-1)
    assert not broken.any(), f"{int(broken.sum())} rows are not finite: {_first(broken)}"
    error = relative_error(out, expected)
    sizes = expected.double().norm(dim=-1)
    typical = sizes.square().mean().sqrt()
    misses = (out.double() - expected).norm(dim=-1)
    wrong = misses > ROW_SLACK * limit * sizes.clamp(min=typical if typical > 0 else 1)
    found = f"error {error:.2%}, limit {limit:.2%}; {int(wrong.sum())} bad rows: {_first(wrong)}"
    assert error <= limit, found
    assert not wrong.any(), found


def assert_same_bits(out, expected):
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype)
    differs = out != expected
    assert not differs.any(), f"{int(differs.sum())} elements differ: {_first(differs)}"


def _first(flags):
    return flags.nonzero()[:4].tolist()
