"""The mma.sync kernel with every architecture's tiles, compiled for the GPU that is here."""

import pytest
import torch
from support import ORDINARY, WIDTHS, Backend, qkv

from sageattn256 import architectures, operator
from sageattn256.architectures import ARCHITECTURES, tiles
from sageattn256.backends.cuda.variants import Variant
from sageattn256.recipe import Precision
from sageattn256.runtime import driver

pytestmark = pytest.mark.gpu

MMA = Backend("mma")
FOREIGN = [(8, 0), (8, 6), (8, 9), (12, 0)]
LIMITS = {"int8": ORDINARY, "fp8": 0.043, "fp16": ORDINARY}  # by the format of PV


def cases():
    """One precision for each tiling, with 8-bit and with 16-bit V. Equal ones share a cubin."""
    for capability in FOREIGN:
        row, found = ARCHITECTURES[capability], {}
        for head_dim in WIDTHS:
            for causal in (False, True):
                for precision in architectures.precisions(capability):
                    tiling = tiles(row, "mma", head_dim, precision, causal)
                    found.setdefault((head_dim, causal, tiling, precision.pv == "fp16"), precision)
        for (head_dim, causal, *_), precision in found.items():
            name = f"{row.target}-d{head_dim}-{precision}{'-causal' * causal}"
            yield pytest.param(row, head_dim, precision, causal, id=name)


@pytest.fixture
def borrow(monkeypatch):
    """Give later calls another architecture's tiles. Returns the variant that a call must run."""

    def from_row(row, head_dim, precision, causal):
        MMA.require(MMA.device, **precision.options())
        here = ARCHITECTURES[torch.cuda.get_device_capability(MMA.device)]
        tiling = tiles(row, "mma", head_dim, precision, causal)
        variant = Variant(here.target, "mma", head_dim, precision, tiling)
        if variant.shared_bytes > here.shared_memory:
            pytest.skip(f"these tiles need {variant.shared_bytes} bytes of shared memory")
        monkeypatch.setattr(architectures, "tiles", lambda _, *rest: tiles(row, *rest))
        operator._prepared.clear()
        return variant

    operator._prepared.clear()
    yield from_row
    operator._prepared.clear()


@pytest.mark.parametrize(("row", "head_dim", "precision", "causal"), [*cases()])
def test_each_architectures_tiles_match_float64(borrow, row, head_dim, precision, causal):
    borrow(row, head_dim, precision, causal)
    q, k, v = qkv(300, 333, head_dim)
    MMA.check(q, k, v, LIMITS[precision.pv], is_causal=causal, **precision.options())


def test_borrowed_tiles_reach_the_launch_of_a_shape_that_ran_before(borrow, monkeypatch):
    q, k, v = qkv(300, 333, 256)  # the width at which the architectures differ
    MMA.attend(q, k, v)
    expected = borrow(ARCHITECTURES[8, 6], 256, Precision(), False)
    steps, chain = [], driver.Chain
    monkeypatch.setattr(driver, "Chain", lambda own, *rest: steps.extend(own) or chain(own, *rest))
    MMA.check(q, k, v)
    (attention,) = [step for step in steps if step.shared_bytes]
    assert attention.blocks == 2 * len(range(0, 300, expected.tiles.cta_q))
    assert attention.threads == expected.threads["attention"]
    assert attention.shared_bytes == expected.shared_bytes
