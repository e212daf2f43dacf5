"""What the kernels are given for a call, as the recording driver sees it. Needs no GPU.

CPU tensors stand for the GPU's, and no kernel is compiled or run.
"""

import ctypes
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from recording_driver import OnLaunch, recording_driver  # noqa: F401
from support import coin, emptied, normal, qkv, shifted

from sageattn256 import backends, sageattn, sageattn_varlen
from sageattn256.backends import head_groups, selfcheck
from sageattn256.backends.cuda import launcher
from sageattn256.backends.cuda.backward_variants import BackwardParams
from sageattn256.backends.cuda.selection_variants import SelectionParams, SelectionVariant
from sageattn256.backends.cuda.sparse import Selection
from sageattn256.backends.cuda.structs import POINTER, Params
from sageattn256.ops import backward, forward
from sageattn256.runtime import nvrtc

STREAM = 0xE00000000
CAPABILITIES = {"hopper": (9, 0), "mma": (8, 9)}
FORWARD = {"classify_mask", "statistics", "quantize_kv", "merge_splits"}
FORWARD |= {f"{name}_attention" for name in CAPABILITIES}
SELECTION = SelectionVariant("sm_89", 64, 128, (), True).kernels


class Launched(NamedTuple):
    kernel: str
    params: ctypes.Structure
    blocks: int
    early: bool


@pytest.fixture(params=CAPABILITIES)
def gpu(request, recording_driver, monkeypatch):  # noqa: F811
    """Has `launched`, and `allocated`, the workspaces and selections by their addresses."""
    capability = CAPABILITIES[request.param]
    gpu = SimpleNamespace(backend=request.param, launched=[], allocated={})

    def on_launch(name, address, blocks, early):
        kernel = name.decode()
        kind = Params if kernel in FORWARD else BackwardParams
        kind = SelectionParams if kernel in SELECTION else kind
        params = kind.from_buffer_copy(kind.from_address(address))
        gpu.launched.append(Launched(kernel, params, blocks, bool(early)))

    def empty(*arguments, allocate=torch.empty, **options):
        x = allocate(*arguments, **options)
        gpu.allocated[x.data_ptr()] = x
        return x

    callback = OnLaunch(on_launch)
    hook = ctypes.c_void_p.in_dll(recording_driver, "on_launch")
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    properties = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: properties)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
    monkeypatch.setattr("torch.empty", empty)
    monkeypatch.setattr(backends, "_why_unusable", lambda *_: None)
    monkeypatch.setattr(nvrtc, "build", lambda *_: nvrtc.Binary(b"cu\0bin", ""))
    monkeypatch.setattr(launcher, "current_stream", lambda _: STREAM)
    caches = (
        (backends, "select"),
        (launcher, "_load"),
        (forward, "_prepared"),
        (backward, "_prepared"),
    )
    for module, name in caches:
        monkeypatch.setattr(module, name, emptied(getattr(module, name)))
    yield gpu
    hook.value = None


def kernels(gpu):
    return [launch.kernel for launch in gpu.launched]


def pointers(params):
    """Those that are not null."""
    found = {name: getattr(params, name) for name, kind in params._fields_ if kind is POINTER}
    return {name: address for name, address in found.items() if address}


def addresses(**tensors):
    return {name: x.data_ptr() for name, x in tensors.items()}


def regions(params):
    return [getattr(params, name) for name, _ in params._fields_ if name.endswith("_region")]


def test_the_forward_kernels_get_each_tensor_with_its_strides(gpu):
    q, k, v = qkv(batch=2, heads=4, kv_heads=2)
    v = v.transpose(1, 2).contiguous().transpose(1, 2)
    mask, blocks = coin(2, 4, 150, 333), coin(2, 4, 2, 3)
    options = {"attn_mask": mask, "block_mask": blocks, "sm_scale": 0.25, "return_lse": True}
    out, lse = sageattn(q, k, v, backend=gpu.backend, **options)

    attention = f"{gpu.backend}_attention"
    assert kernels(gpu) == ["classify_mask", "statistics", "quantize_kv", attention]
    assert [x.early for x in gpu.launched] == [False, *[gpu.backend == "hopper"] * 3]
    assert len({bytes(x.params) for x in gpu.launched}) == 1
    p = gpu.launched[0].params
    tensors = addresses(q=q, k=k, v=v, out=out, lse=lse, mask=mask, block_mask=blocks)
    assert pointers(p) == tensors | {"workspace": p.workspace}
    for name, x in {"q": q, "k": k, "v": v, "out": out, "mask": mask, "block": blocks}.items():
        assert tuple(getattr(p, f"{name}_strides")) == x.stride(), name
    assert (p.batch, p.heads, p.kv_heads, p.queries, p.keys, p.scale) == (2, 4, 2, 150, 333, 0.25)
    assert max(regions(p)) < gpu.allocated[p.workspace].nbytes


def test_a_later_call_keeps_no_pointer_of_an_earlier_one(gpu):
    calls = [qkv(), qkv()]
    outs = [sageattn(*inputs, backend=gpu.backend) for inputs in calls]
    assert kernels(gpu) == 2 * ["statistics", "quantize_kv", f"{gpu.backend}_attention"]
    for launch, (q, k, v), out in zip(gpu.launched[::3], calls, outs, strict=True):
        p = launch.params
        assert pointers(p) == addresses(q=q, k=k, v=v, out=out) | {"workspace": p.workspace}


def test_the_kernels_write_over_a_fused_q_with_its_strides(gpu):
    q, k, v = normal(2, 150, 3, 4, 64).permute(2, 0, 3, 1, 4)
    sageattn(q, k, v, backend=gpu.backend, out=q)
    p = gpu.launched[-1].params
    assert pointers(p) == addresses(q=q, k=k, v=v, out=q) | {"workspace": p.workspace}
    assert tuple(p.out_strides) == q.stride()


def test_an_out_that_takes_no_vectors_gets_the_unaligned_kernels(gpu, monkeypatch):
    checked = []
    monkeypatch.setattr(selfcheck, "require", lambda *arguments: checked.append(arguments))
    q, k, v = qkv()
    for out in (q, shifted(q), normal(1, 2, 150, 68)[..., :64]):
        sageattn(q, k, v, backend=gpu.backend, out=out)
        assert gpu.launched[-1].params.out == out.data_ptr()
    found = [("unaligned" in subject.name, not problem.aligned) for subject, problem in checked]
    assert found == [(False, False), (True, True), (True, True)]


@pytest.mark.parametrize("options", [{}, {"softmax": "linear"}], ids=["exact", "linear"])
def test_writing_over_q_takes_at_most_256_mib_for_a_long_video(gpu, options):
    q, k, v = torch.empty(3, 1, 56, 37760, 128, dtype=torch.bfloat16)  # no page of it is touched
    gpu.allocated.clear()
    sageattn(q, k, v, backend=gpu.backend, out=q, **options)
    assert 2**27 < sum(x.nbytes for x in gpu.allocated.values()) <= 256 * 2**20
    assert all(x.params.out == x.params.q for x in gpu.launched)


def test_packed_sequences_bring_their_starts(gpu):
    q, k, v = (x[0].transpose(0, 1) for x in qkv())
    starts = [torch.tensor([0, 100, end], dtype=torch.int32) for end in (150, 333)]
    sageattn_varlen(q, k, v, *starts, 100, 233, backend=gpu.backend)
    p = gpu.launched[0].params
    assert [p.query_starts, p.key_starts] == [x.data_ptr() for x in starts]
    assert (p.batch, p.queries, p.keys, p.packed_queries, p.packed_keys) == (2, 100, 233, 150, 333)


def test_split_keys_are_merged(gpu):
    sageattn(*qkv(3, 5000), backend=gpu.backend)
    assert kernels(gpu)[-1] == "merge_splits" and gpu.launched[-1].params.kv_splits > 1


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_bits_of_unmasked_keys_are_zeroed_first_on_the_same_stream(gpu, capfd, direction):
    q, k, v = qkv(300, 333)
    out = sageattn(q.requires_grad_(), k, v, attn_mask=coin(300, 333), backend=gpu.backend)
    if direction == "backward":
        capfd.readouterr(), gpu.launched.clear(), out.backward(normal(*out.shape))
    lines = [x for x in capfd.readouterr().out.splitlines() if x.startswith(("set", "launch"))]
    p = gpu.launched[0].params
    assert lines[0] == f"set {p.workspace + p.unmasked_region:#x} 0 {384 // 32} on {STREAM:#x}"
    assert all(x.startswith("launch") and f"on {STREAM:#x}" in x for x in lines[1:])


def test_each_group_of_heads_gets_its_own_slices(gpu, monkeypatch):
    monkeypatch.setattr(head_groups, "MAX_WORKSPACE", 1)
    q, k, v = qkv(heads=4, kv_heads=2)
    out = sageattn(q, k, v, backend=gpu.backend)
    for head, launch in zip(range(2), gpu.launched[::3], strict=True):
        own = addresses(q=q[:, 2 * head], k=k[:, head], v=v[:, head], out=out[:, 2 * head])
        assert pointers(launch.params).items() >= own.items()


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("shape", "classified"), [((1, 1), 1), ((2, 1), 2), ((1, 3), 3), ((2, 3), 6)], ids=str
)
def test_groups_of_heads_classify_each_part_of_a_mask_once(
    gpu, monkeypatch, capfd, direction, shape, classified
):
    monkeypatch.setattr(head_groups, "MAX_WORKSPACE", 1)
    (q, k, v), mask = qkv(300, batch=2, heads=3), coin(*shape, 300, 333)
    out = sageattn(q.requires_grad_(), k, v, attn_mask=mask, backend=gpu.backend)
    if direction == "backward":
        capfd.readouterr(), gpu.launched.clear(), out.backward(normal(*out.shape))
    assert kernels(gpu).count("classify_mask") == classified
    assert sum(x.startswith("set") for x in capfd.readouterr().out.splitlines()) == classified

    def mask_of(p):
        return p.mask, p.workspace, p.coverage_region, p.mask_bit_region, p.unmasked_region

    for launch in gpu.launched:
        if launch.kernel == "classify_mask":
            latest = mask_of(launch.params)
        assert mask_of(getattr(launch.params, "qk", launch.params)) == latest


def test_a_mask_that_alone_exceeds_the_bound_does_not_split_the_call(gpu, monkeypatch):
    monkeypatch.setattr(head_groups, "MAX_WORKSPACE", 2**21)
    q, k, v = qkv(5000, 5000)
    sageattn(q, k, v, attn_mask=torch.ones(5000, 5000, dtype=torch.bool), backend=gpu.backend)
    assert kernels(gpu).count("statistics") == 1 and gpu.launched[0].params.tile_region > 2**21


def test_the_backward_kernels_get_each_tensor_and_its_gradient(gpu):
    inputs, mask = [x.requires_grad_() for x in qkv(heads=4, kv_heads=2)], coin(333)
    out, lse = sageattn(*inputs, attn_mask=mask, return_lse=True, backend=gpu.backend)
    saved_mask = out.grad_fn.saved_tensors[-1]
    assert torch.equal(saved_mask, mask)
    gpu.launched.clear()
    d_out, d_lse = normal(1, 150, 4, 64).transpose(1, 2), torch.randn(lse.shape)
    dq, dk, dv = torch.autograd.grad((out, lse), inputs, (d_out, d_lse))

    passes = ["dkv_pass"] if gpu.backend == "hopper" else ["dv_pass", "dk_pass"]
    fallback = ["judge_heads", "fallback_sums", "fallback_passes"]
    prepass = ["classify_mask", "statistics", "statistics", "prepare_keys", "prepare_queries"]
    assert kernels(gpu) == [*prepass, "dq_pass", *passes, *fallback]
    p, (q, k, v) = gpu.launched[-1].params, inputs
    given = [bytes(x.params) for x in gpu.launched]
    assert given == [bytes(p.qk), bytes(p.qk), bytes(p.ov), *[bytes(p)] * (len(given) - 3)]
    shared = addresses(v=v, out=out, mask=saved_mask) | {"workspace": p.qk.workspace}
    assert pointers(p.qk) == shared | addresses(q=q, k=k, lse=lse)
    assert pointers(p.ov) == shared | addresses(q=d_out, k=v, lse=d_lse)
    assert pointers(p) == addresses(dq=dq, dk=dk, dv=dv)
    assert p.ov.q_strides[1:] == list(d_out.stride()[1:])
    own = [p.ov.tile_region, p.ov.scale_region, p.ov.channel_region, *regions(p)]
    assert len(set(own)) == len(own) and min(own) > max(regions(p.qk))
    assert max(own) < gpu.allocated[p.qk.workspace].nbytes


def test_an_unaligned_gradient_is_self_checked_as_unaligned(gpu, monkeypatch):
    checked = []
    monkeypatch.setattr(selfcheck, "require", lambda *arguments: checked.append(arguments))
    q, k, v = qkv()
    sageattn(q.requires_grad_(), k, v, backend=gpu.backend).backward(shifted(normal(*q.shape)))
    found = [("unaligned" in subject.name, not problem.aligned) for subject, problem in checked]
    assert found == [(False, False), (True, True), (True, True)]
    assert [subject.name.endswith("fallback") for subject, _ in checked] == [False, False, True]


@pytest.mark.parametrize("wanted", [{"density": 0.3}, {"max_error": 0.03}], ids=str)
@pytest.mark.parametrize("queries", [1000, 300])
def test_attention_reads_what_the_selection_kernels_write(gpu, wanted, queries):
    (q, k, v), mask = qkv(queries, 1000, batch=2), coin(2, 1, 1, 1000)
    sageattn(q, k, v, attn_mask=mask, backend=gpu.backend, **wanted)

    selecting = [x for x in gpu.launched if x.kernel in SELECTION]
    probing = ["take_probes", "probe", "sum_errors"] * ("max_error" in wanted)
    order = ["arrange", "sample", "find_directions", "project", "halve", "pool", "estimate"]
    order += [*probing, "threshold", "choose", "statistics"]
    assert list(dict.fromkeys(kernels(gpu)))[: len(order)] == order
    assert not gpu.launched[len(selecting)].early  # the pre-pass reads the order before it waits
    assert all(x.blocks % 4 == 0 for x in selecting)  # as many for each KV head
    found, p = pointers(selecting[0].params), gpu.launched[-1].params
    for name, address in addresses(q=q, k=k, v=v, mask=mask).items():
        assert found.pop(name) == address == getattr(p, name), name
    assert (p.order == p.query_order) == (queries == 1000)
    for name in Selection._fields:
        assert found.pop(name) == getattr(p, name) in gpu.allocated, name
    scratch = sorted(found.values())
    end = scratch[0] + gpu.allocated[scratch[0]].nbytes
    assert len(scratch) == (17 if probing else 11)
    assert all(a < b for a, b in pairwise([*scratch, end]))
