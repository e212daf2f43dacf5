"""Has the router treat the CPU as a GPU, with the reference backend as its kernel."""

from dataclasses import dataclass, field

import pytest

from sageattn256.router import call, forget, measure, tables
from sageattn256.router.decision import Timing

FEWEST_KEYS = 40  # a call with fewer is too small to be timed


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
    target = call.Target("reference", "int8/int8/fp32", capability=(9, 0))
    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(measure.SETTING, raising=False)
    monkeypatch.setattr(call, "_target", lambda *_: target)
    monkeypatch.setattr(tables, "WORTH_TIMING", tables.Least(1, FEWEST_KEYS))
    monkeypatch.setattr(tables, "expects_gain", lambda *_: fake.table_expects_gain)
    monkeypatch.setattr(measure, "_time", fake.time)
    forget()
    yield fake
    forget()
