"""The host follows the kernels' declaration of their argument."""

import ctypes

import pytest

from sageattn256.backends.cuda import structs
from sageattn256.backends.cuda.variants import variants
from sageattn256.runtime import nvrtc


def edit(monkeypatch, header, old, new):
    sources = nvrtc.sources()
    assert old in sources[header]
    edited = sources | {header: sources[header].replace(old, new)}
    monkeypatch.setattr(nvrtc, "sources", lambda: edited)


def test_a_field_added_in_cuda_moves_the_later_ones_on_the_host(monkeypatch):
    edit(monkeypatch, "params.cuh", b"int causal;", b"int added, causal;")

    class Params(ctypes.Structure):
        _fields_ = structs.fields("params.cuh", "Arguments")

    assert Params.added.offset == structs.Params.causal.offset
    assert Params.scale.offset == structs.Params.scale.offset + 4


def test_a_workspace_type_that_outgrows_its_allotment_does_not_compile(monkeypatch):
    edit(monkeypatch, "workspace.cuh", b"struct Counters {", b"struct Counters { int added;")
    with pytest.raises(nvrtc.CompileError, match="static assertion"):
        variants("sm_89")[0].build()


def test_a_misspelt_field_raises():
    with pytest.raises(AttributeError, match="casual"):
        structs.Params(casual=1)
