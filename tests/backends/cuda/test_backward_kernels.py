"""The backward kernels: every card's configuration, CUDA graphs, streams and the workspace."""

from itertools import product
from pathlib import Path

import pytest
import torch
from gradient_support import assert_gradients, check, exact, falling_back, found, gradients
from support import (
    WIDTHS,
    Backend,
    assert_same_bits,
    coin,
    emptied,
    every_width,
    normal,
    on_backends,
    qkv,
)

from sageattn256 import sageattn
from sageattn256.backends import head_groups, selfcheck
from sageattn256.backends.cuda import backward, launcher
from sageattn256.backends.cuda.backward_variants import backward_of
from sageattn256.backends.cuda.configuration import KernelSpec, candidates, choose
from sageattn256.backends.cuda.variants import Variant, variant_for
from sageattn256.core.accuracy import relative_error
from sageattn256.core.architectures import BY_TARGET
from sageattn256.core.recipe import PRECISIONS, Precision
from sageattn256.errors import SelfCheckError
from sageattn256.ops import backward as backward_operator
from sageattn256.ops import checks
from sageattn256.ops.arguments import Arguments
from sageattn256.runtime import nvrtc

both_kernels = on_backends("hopper", "mma")
every_card = pytest.mark.parametrize(
    ("name", "card"),
    [(name, card) for card in dict.fromkeys(BY_TARGET.values()) for name in card.backends],
    ids=lambda x: getattr(x, "target", x),
)


def variant_of(name, card, inputs):
    problem = checks.problem_of(Arguments(*inputs))
    return problem, backward_of(variant_for(problem, name, Precision(), card), card)


@every_card
@every_width
def test_every_card_has_the_shared_memory(name, card, head_dim):
    assert variant_of(name, card, qkv(head_dim=head_dim))[1].shared_bytes <= card.shared_memory


@every_card
@every_width
def test_both_passes_round_k_alike_in_every_configuration(name, card, head_dim):
    """The keys that share a scale must be the same, and lie in one tile of the backward pass."""
    sides = (64, 128, 192, 256, 384)
    choices = [
        (
            precision,
            blocks,
            choose(card, KernelSpec(name, head_dim, precision, causal, masked, blocks)),
        )
        for precision in PRECISIONS
        for causal, masked in product((False, True), repeat=2)
        for blocks in [(0, 0), *product(sides, sides)]
    ]
    if name == "mma":
        choices += [(Precision(), (0, 0), config) for config in candidates(card, head_dim)]
    for precision, blocks, config in choices:
        forward = Variant(card.target, name, head_dim, precision, config)
        variant = backward_of(forward, card, blocks)
        assert variant.group_keys == forward.group_keys
        assert variant.config.cta_k % variant.group_keys == 0, (forward, blocks)
        assert not any(side % variant.config.cta_k for side in blocks)
        assert (
            variant.shared_bytes <= card.shared_memory or forward.shared_bytes > card.shared_memory
        ), str(variant)


@on_backends("hopper", "mma")
def test_small_causal_blocks_pass_the_self_check(backend):
    inputs, grad = qkv(200, 200, 128), normal(1, 2, 200, 128)
    blocks = {"block_mask": torch.ones(4, 4, dtype=torch.bool), "block_size": 64}
    results = found(backend, inputs, grad, is_causal=True, **blocks)
    assert_gradients(results, exact(inputs, grad, is_causal=True))


@every_card
def test_the_docs_give_each_cards_tiles(name, card):
    page = (Path(__file__).parents[3] / "CONTRIBUTING.md").read_text(encoding="utf-8")
    variants = (variant_of(name, card, qkv(head_dim=width))[1] for width in WIDTHS)
    cells = (
        f"{x.row_tiles * x.config.cta_q} x {x.config.cta_k}, {x.config.stages}" for x in variants
    )
    assert f"| {' | '.join(cells)} |" in page


def test_the_workspace_is_linear_in_the_tokens():
    def workspace(tokens):
        inputs = [torch.empty(1, 1, tokens, 256, device="meta")] * 3
        problem, variant = variant_of("hopper", BY_TARGET["sm_90a"], inputs)
        return backward.params_of(problem, problem, variant)[1].size

    assert all(8 <= workspace(tokens) / (tokens * 256) < 8.5 for tokens in (2**10, 2**20))


@on_backends("hopper", "mma", "mma:sm_89", "mma:sm_75")
@every_width
def test_each_configuration_skips_and_masks_tiles(backend, head_dim):
    inputs = qkv(520, 555, head_dim, heads=4, kv_heads=2)
    segments = (torch.arange(520)[:, None] >= 200) == (torch.arange(555) >= 260)
    for is_causal in (False, True):
        check(backend, inputs, attn_mask=segments, is_causal=is_causal)


@both_kernels
def test_more_tiles_than_a_warp_searches_at_once(backend):
    keep = (torch.arange(4500) < 60) | (torch.arange(4500) > 4400)
    check(backend, qkv(4500, 4500, heads=1), attn_mask=keep & keep[:, None])


@both_kernels
def test_long_gaussian_rows_stay_in_8_bits(backend):
    inputs, grad = qkv(4096, 32760, 128, heads=8), normal(1, 8, 4096, 128)
    judged = found(backend, inputs, grad)
    with falling_back(False):
        for x, y in zip(judged, found(backend, inputs, grad), strict=True):
            assert_same_bits(x, y)


@both_kernels
@every_width
def test_the_error_is_no_larger_than_the_references(backend, head_dim):
    inputs, grad = qkv(300, 400, head_dim), normal(1, 2, 300, head_dim)
    truth = gradients(
        torch.nn.functional.scaled_dot_product_attention, [x.double() for x in inputs], grad
    )
    ours, theirs = found(backend, inputs, grad), found(Backend("reference"), inputs, grad)
    for x, y, expected in zip(ours, theirs, truth, strict=True):
        assert relative_error(x, expected) <= 1.1 * relative_error(y, expected)


@both_kernels
def test_one_head_at_a_time_gives_the_same_bits(backend, monkeypatch):
    inputs, grad = qkv(batch=2, heads=4, kv_heads=2), normal(2, 4, 150, 64)
    mask = coin(2, 4, 150, 333)
    whole = found(backend, inputs, grad, attn_mask=mask)
    monkeypatch.setattr(head_groups, "MAX_WORKSPACE", 1)
    monkeypatch.setattr(backward_operator, "_prepared", emptied(backward_operator._prepared))
    for x, y in zip(found(backend, inputs, grad, attn_mask=mask), whole, strict=True):
        assert_same_bits(x, y)


def several_waves(backend):
    return [backend.put(x) for x in (*qkv(2400, 2100, heads=11), normal(1, 11, 2400, 64))]


def flat_gradients(backend, q, k, v, grad):
    return torch.cat(gradients(sageattn, (q, k, v), grad, backend=backend.name), 2)


@both_kernels
def test_a_cuda_graph_replays_with_new_inputs(backend):
    static, fresh = several_waves(backend), several_waves(backend)
    expected, graph = flat_gradients(backend, *fresh), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = flat_gradients(backend, *static)
    for target, source in zip(static, fresh, strict=True):
        target.copy_(source)
    graph.replay()
    assert_same_bits(result, expected)


@both_kernels
def test_nothing_depends_on_the_stream_or_on_recycled_memory(backend):
    tensors = several_waves(backend)
    expected = flat_gradients(backend, *tensors)
    for byte in (0x00, 0x7F, 0xFF):  # zero, a huge float, and NaN or -1
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(torch.cuda.Stream()):  # its pool has only the poisoned block
            expected.new_full((256 << 20,), byte, dtype=torch.uint8)
            assert_same_bits(flat_gradients(backend, *tensors), expected)


@pytest.mark.gpu
def test_a_wrong_backward_kernel_never_gives_a_gradient(monkeypatch, tmp_path):
    backend, sources = Backend("mma"), nvrtc.sources()
    backend.check(*qkv())
    broken = sources["backward/weights.cuh"].replace(b"ptx::exp2(", b"fabsf(")
    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path))
    monkeypatch.delenv(selfcheck.SWITCH, raising=False)
    monkeypatch.setattr(nvrtc, "sources", lambda: sources | {"backward/weights.cuh": broken})
    monkeypatch.setattr(launcher, "_load", emptied(launcher._load))
    monkeypatch.setattr(backward_operator, "_prepared", emptied(backward_operator._prepared))
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    with pytest.raises(SelfCheckError, match=r"mma d64 .* backward .* failed its self-check"):
        found(backend, qkv(), normal(1, 2, 150, 64))
