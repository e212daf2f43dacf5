"""The mma.sync kernel in each card's own configuration, compiled for the GPU that is here."""

from itertools import product

import pytest
from support import ORDINARY, WIDTHS, Backend, coin, qkv

from sageattn256 import architectures, arguments, sageattn
from sageattn256.architectures import ARCHITECTURES
from sageattn256.backends.cuda.configuration import Kernel, choose
from sageattn256.backends.cuda.variants import variant_for
from sageattn256.recipe import Precision

LIMITS = {"int8": ORDINARY, "fp8": 0.043, "fp16": ORDINARY}  # by the format of PV


def cases():
    """One precision for each configuration, with 8-bit and with 16-bit V."""
    found = {}
    for capability, card in ARCHITECTURES.items():
        precisions = architectures.precisions(capability)
        for head_dim, causal, precision in product(WIDTHS, (False, True), precisions):
            configuration = choose(card, Kernel("mma", head_dim, precision, causal))
            name = f"{card.target}-d{head_dim}-{precision}{'-causal' * causal}"
            case = pytest.param(card, head_dim, precision, causal, id=name)
            found.setdefault((head_dim, causal, configuration, precision.pv == "fp16"), case)
    return list(found.values())


@pytest.mark.gpu
@pytest.mark.parametrize(("card", "head_dim", "precision", "causal"), cases())
def test_each_cards_configuration_matches_float64(card, head_dim, precision, causal):
    backend = Backend(f"mma:{card.target}")
    backend.require(backend.device, **precision.options())
    q, k, v = qkv(300, 333, head_dim)
    backend.check(q, k, v, LIMITS[precision.pv], is_causal=causal, **precision.options())
    if precision == Precision() and not causal:
        backend.check(q, k, v, attn_mask=coin(300, 333))


@pytest.mark.parametrize("card", ARCHITECTURES.values(), ids=lambda card: card.target)
@pytest.mark.parametrize("head_dim", WIDTHS)
def test_a_borrowed_configuration_differs_from_the_cards_own_kernel_in_its_target_alone(
    card, head_dim
):
    problem = arguments.describe(*qkv(head_dim=head_dim), None, "HND", False, None, None, True)
    own = variant_for(problem, "mma", Precision(), card)
    borrowed = variant_for(problem, "mma", Precision(), ARCHITECTURES[9, 0], card)
    assert borrowed.target == "sm_90a" and borrowed.defines() == own.defines()


def test_an_unknown_card_is_refused():
    with pytest.raises(ValueError, match="'mma:sm_61'"):
        sageattn(*qkv(), backend="mma:sm_61")
