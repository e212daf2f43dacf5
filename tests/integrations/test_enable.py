import threading

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same_bits, qkv
from torch import nn
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.utils.checkpoint import checkpoint

import sageattn256
from sageattn256 import UnsupportedError, enable, patch_diffusers, sageattn
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.router import NO_GPU, scope
from sageattn256.utils.torch_private import torch_attention


class Attention(nn.Module):
    """With `reentrant` set, it checkpoints its own body, as sd-scripts' Flux does."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.project, self.reentrant = nn.Linear(64, 192), reentrant

    def body(self, x):
        return F.scaled_dot_product_attention(*self.project(x).chunk(3, -1))

    def forward(self, x):
        if self.reentrant is None:
            return self.body(x)
        return checkpoint(self.body, x, use_reentrant=self.reentrant)


def tokens():
    return torch.randn(1, 2, 130, 64)


def gradient(model, x):
    x = x.clone().requires_grad_()
    model(x).square().sum().backward()
    return x.grad


def test_every_thread_is_routed_with_the_options():
    q, k, v = qkv()
    found = []
    with enable(always=True, pv_dtype="fp16") as enabled:
        thread = threading.Thread(
            target=lambda: found.append(F.scaled_dot_product_attention(q, k, v))
        )
        thread.start()
        thread.join()
        found.append(sageattn256.scaled_dot_product_attention(q, k, v))
    assert enabled.stats.quantized == 2
    for out in found:
        assert_same_bits(out, sageattn(q, k, v, pv_dtype="fp16"))


def test_by_default_a_call_is_quantized_only_where_that_is_faster():
    q, k, v = qkv()
    with enable() as enabled:
        assert_same_bits(F.scaled_dot_product_attention(q, k, v), torch_attention(q, k, v))
    assert enabled.stats.exact == {NO_GPU: 1}


def test_torchs_own_modules_are_reached():
    layer, x = nn.MultiheadAttention(64, 1), torch.randn(130, 1, 64)
    with enable(always=True) as enabled, torch.no_grad():
        layer(x, x, x, need_weights=False)
    assert enabled.stats.quantized == 1


def test_undo_leaves_no_trace_in_any_order():
    before = dict(vars(F)), dict(vars(CausalBias))
    q, k, v = qkv()
    first, second = enable(always=True), enable(always=True, pv_dtype="fp16")
    imported_by_name = F.scaled_dot_product_attention
    imported_by_name(q, k, v)
    first.undo()
    first.undo()
    imported_by_name(q, k, v)
    second.undo()
    assert_same_bits(imported_by_name(q, k, v), torch_attention(q, k, v))
    assert (first.stats.quantized, second.stats.quantized) == (0, 2)
    assert (dict(vars(F)), dict(vars(CausalBias))) == before
    assert scope.everywhere is None


def test_torchs_causal_masks_keep_their_meaning():
    q, k, v = qkv()
    with enable(always=True):
        out = F.scaled_dot_product_attention(q, k, v, causal_lower_right(150, 333))
    mask = torch.ones(150, 333, dtype=torch.bool).tril(183)
    assert_close(out, exact_attention(q, k, v, attn_mask=mask), 0.005)


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_passes_of_a_checkpoint_inside_a_layer_are_quantized(reentrant):
    model, x = Attention(reentrant), tokens()
    expected = gradient(model, x)
    with enable(always=True, train=True) as enabled:
        assert 0 < relative_error(gradient(model, x), expected) < 0.04
    assert (enabled.stats.quantized, enabled.stats.exact) == (2, {})


def test_a_patch_takes_its_own_models_calls():
    patched, other, x = Attention(), Attention(), tokens()
    with torch.no_grad():
        exact = patched(x)
        with enable(always=True) as enabled, patch_diffusers(patched) as patch:
            assert_same_bits(patched(x), exact)
            other(x)
    assert (enabled.stats.quantized, enabled.stats.exact) == (1, {})
    assert (patch.stats.quantized, patch.stats.exact) == (0, {NO_GPU: 1})


@pytest.mark.parametrize("patch_trains", [False, True])
@pytest.mark.parametrize("enable_trains", [False, True])
def test_a_checkpoint_inside_a_patched_layer_is_recomputed_as_it_ran(patch_trains, enable_trains):
    model, x = Attention(reentrant=False), tokens()
    expected = gradient(model, x)
    patch = patch_diffusers(model, always=True, train=patch_trains)
    with enable(always=True, train=enable_trains) as enabled:
        assert relative_error(gradient(model, x), expected) < 0.04
    assert (enabled.stats.quantized, patch.stats.quantized) == (2 * enable_trains, 0)


def test_a_compiled_checkpoint_follows_enable_and_undo():
    torch.compiler.reset()
    model, x = Attention(reentrant=False), tokens()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    expected = gradient(compiled, x)
    with enable(always=True, train=True):
        quantized = gradient(model, x)
        assert_same_bits(gradient(compiled, x), quantized)
    assert not torch.equal(quantized, expected)
    assert_same_bits(gradient(compiled, x), expected)


@pytest.mark.parametrize("sparse", [{"density": 0.5}, {"max_error": 0.05}])
def test_a_call_can_be_sparse(sparse):
    q, k, v = qkv(700, 700)
    with enable(always=True, dense_tokens=slice(0, 10), **sparse) as enabled:
        out = F.scaled_dot_product_attention(q, k, v)
    assert_same_bits(out, sageattn(q, k, v, dense_tokens=slice(0, 10), **sparse))
    assert "{} {}".format(*next(iter(sparse.items()))) in str(enabled.stats)


def test_strict_raises_for_a_call_that_cannot_be_quantized():
    with enable(always=True, strict=True), pytest.raises(UnsupportedError, match="dropout"):
        F.scaled_dot_product_attention(*qkv(), dropout_p=0.1)


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"profile": "a.json"}, "profile='a.json' needs the names"),
        ({"exact_blocks": "0"}, "exact_blocks='0' needs the names"),
        ({"exact_first_steps": 2}, "exact_first_steps=2 needs a pipeline's steps"),
        ({"exact_last_steps": 2}, "exact_last_steps=2 needs a pipeline's steps"),
        ({"dense_first_steps": 2}, "dense_first_steps=2 needs a pipeline's steps"),
        ({"dense_tokens": slice(0, 5)}, "needs a density"),
        ({"steps": 4}, "unknown option"),
        ({"name": "x"}, "unknown option"),
        ({"pv_dtype": "fp4"}, "fp4"),
        ({"train": True, "density": 0.5}, "density=0.5"),
    ],
)
def test_an_option_that_cannot_hold_is_an_error(options, shown):
    with pytest.raises((TypeError, ValueError), match=shown):
        enable(**options)
    assert F.scaled_dot_product_attention is torch_attention
