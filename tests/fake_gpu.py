"""Has the router treat the CPU as a GPU, with the reference backend as its kernel."""

from dataclasses import dataclass, field

import pytest

from sageattn256 import router
from sageattn256.router import forget, measure, tables, workload
from sageattn256.router.decision import Timing
from sageattn256.router.policy import Policy
from sageattn256.router.stats import Stats
from sageattn256.router.steps import ORDINARY

FEWEST_KEYS = 40  # a call with fewer is too small to be timed


class Host:
    """The least host of the router: `patch_diffusers`' options, a Stats, and a way to call."""

    def __init__(self, **options):
        self.request, self.stats = Policy(**options).request("", ORDINARY), Stats()

    def attend(self, *args, layer="", baseline=router.TORCH, **keywords):
        wishes = {name: keywords.pop(name) for name in router.Request._fields if name in keywords}
        caller = router.Caller(self.request._replace(**wishes), layer, self.stats)
        return router.attend(caller, baseline, *args, **keywords)


@dataclass
class FakeGpu:
    speedup: float = 2.0  # what a timing finds
    sparse_speedup: float = 4.0
    table_expects_gain: bool = True
    timed: list = field(default_factory=list)  # the tensors of each timing

    def time(self, tensors, causal, request, *_):
        self.timed.append(tensors)
        return Timing(self.speedup, 1.0, request.density and self.speedup / self.sparse_speedup)


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path):
    fake = FakeGpu()
    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(measure.SETTING, raising=False)
    monkeypatch.setattr(workload, "_on_gpu", lambda target, _: target._replace(capability=(9, 0)))
    monkeypatch.setattr(tables, "WORTH_TIMING", tables.Least(1, FEWEST_KEYS))
    monkeypatch.setattr(tables, "expects_gain", lambda *_: fake.table_expects_gain)
    monkeypatch.setattr(measure, "_time", fake.time)
    forget()
    yield fake
    forget()
