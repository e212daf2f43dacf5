"""The mma.sync kernel in each card's own configuration, compiled for the GPU that is here."""

from itertools import product
from pathlib import Path

import pytest
import torch
from support import ORDINARY, WIDTHS, Backend, coin, qkv

from sageattn256 import UnsupportedError, sageattn
from sageattn256.backends.cuda import variant_in_force
from sageattn256.backends.cuda.configuration import KernelSpec, choose
from sageattn256.backends.cuda.variants import variant_for, variants
from sageattn256.core import architectures
from sageattn256.core.architectures import ARCHITECTURES, BY_TARGET, TURING
from sageattn256.core.recipe import Precision
from sageattn256.ops import checks
from sageattn256.ops.arguments import Arguments

LIMITS = {"int8": ORDINARY, "fp8": 0.043, "fp16": ORDINARY}  # by the format of PV
LINEAR_LIMIT = 0.029


def cases():
    """One precision for each configuration and softmax, with 8-bit and with 16-bit V."""
    found = {}
    for capability, card in ARCHITECTURES.items():
        precisions = architectures.precisions(capability)
        for head_dim, causal, precision in product(WIDTHS, (False, True), precisions):
            configuration = choose(card, KernelSpec("mma", head_dim, precision, causal))
            name = f"{card.target}-d{head_dim}-{precision}{'-causal' * causal}"
            case = pytest.param(card, head_dim, precision, causal, id=name)
            kind = precision.pv == "fp16", precision.softmax
            found.setdefault((head_dim, causal, configuration, kind), case)
    return list(found.values())


@pytest.mark.gpu
@pytest.mark.parametrize(("card", "head_dim", "precision", "causal"), cases())
def test_each_cards_configuration_matches_float64(card, head_dim, precision, causal):
    backend = Backend(f"mma:{card.target}")
    backend.require(backend.device, **precision.options())
    q, k, v = qkv(300, 333, head_dim)
    limit = LINEAR_LIMIT if precision.softmax == "linear" else LIMITS[precision.pv]
    backend.check(q, k, v, limit, is_causal=causal, **precision.options())
    if precision == Precision() and not causal:
        backend.check(q, k, v, attn_mask=coin(300, 333))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_turing_takes_values_far_outside_float16s_range(dtype, size):
    q, k, v = qkv(dtype=torch.float32)
    q[:, :, ::3] *= 1e-9  # each token has a range of its own
    Backend("mma:sm_75").check(*(x.to(dtype) for x in (q * size, k / size, v * size)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_turing_saturates_its_output_and_passes_nan_on(dtype):
    backend, largest = Backend("mma:sm_75"), torch.finfo(dtype).max
    q, k, v = qkv(dtype=dtype)
    q[0, 0, 1, 5], q[0, 0, 2, 9], v[..., 0] = torch.nan, torch.inf, largest
    v[..., 1::2, 1], v[..., ::2, 1] = -largest, -largest / 1.01
    out = backend.attend(q, k, v)
    assert out.isnan().any(-1).nonzero().tolist() == [[0, 0, 1], [0, 0, 2]]
    assert not out.isinf().any() and out[0, 1, :, 0].min() >= 0.99 * largest


@pytest.mark.parametrize("head_dim", WIDTHS)
def test_two_turing_blocks_share_an_sm_where_they_can(head_dim):
    problem = checks.problem_of(Arguments(*qkv(head_dim=head_dim)))
    variant = variant_for(problem, "mma", Precision(), TURING)
    assert TURING.shared_memory // (variant.shared_bytes + 256) >= (1 if head_dim == 256 else 2)


def test_turing_refuses_a_later_cards_configuration(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    problem = checks.problem_of(Arguments(*qkv()))
    assert variant_in_force("mma", problem, Precision()).config.turing
    with pytest.raises(UnsupportedError, match="'mma:sm_89'"):
        variant_in_force("mma:sm_89", problem, Precision())


def test_sm121_has_the_cubins_of_sm120():
    assert variants("sm_121") == variants("sm_120")


@pytest.mark.parametrize("card", BY_TARGET.values(), ids=BY_TARGET)
@pytest.mark.parametrize("head_dim", WIDTHS)
def test_a_borrowed_configuration_differs_from_the_cards_own_kernel_in_its_target_alone(
    card, head_dim
):
    problem = checks.problem_of(Arguments(*qkv(head_dim=head_dim)))
    own = variant_for(problem, "mma", Precision(), card)
    borrowed = variant_for(problem, "mma", Precision(), ARCHITECTURES[9, 0], card)
    assert borrowed.target == "sm_90a" and borrowed.defines() == own.defines()


def test_an_unknown_card_is_refused():
    with pytest.raises(ValueError, match="'mma:sm_61'"):
        sageattn(*qkv(), backend="mma:sm_61")


@pytest.mark.parametrize(
    ("backend", "card"), [(name, card) for card in BY_TARGET.values() for name in card.backends]
)
def test_the_docs_give_each_cards_configurations(backend, card):
    page = (Path(__file__).parents[3] / "CONTRIBUTING.md").read_text(encoding="utf-8")
    cells = (f"`{choose(card, KernelSpec(backend, head_dim, Precision()))}`" for head_dim in WIDTHS)
    assert f"| {' | '.join(cells)} |" in page
