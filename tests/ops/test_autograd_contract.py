"""The backward pass as a part of autograd: tracing, checkpointing, memory and refusals."""

import pytest
import torch
from gradient_support import assert_gradients, every_backward, exact, found, gradients
from support import assert_same_bits, coin, normal, on_backends, qkv
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from sageattn256 import UnsupportedError, sageattn
from sageattn256.ops import forward
from sageattn256.ops.backward import attention_backward


def assert_all_same(results, expected):
    for x, y in zip(results, expected, strict=True):
        assert_same_bits(x, y)


@every_backward
@pytest.mark.parametrize("call", ["plain", "masked NHD with LSE", "packed"])
def test_both_operators_pass_opcheck(backend, call):
    inputs = [backend.put(x) for x in qkv(40, 50)]
    rest = (None, None, None, 0, 0, "HND", False, None, False)
    if call == "packed":
        cuts = backend.put(torch.tensor([0, 15, 40], dtype=torch.int32))
        inputs = [x[0].transpose(0, 1) for x in inputs]
        rest = (None, cuts, cuts.clone(), 25, 25, "packed", True, None, True)
    elif call != "plain":
        inputs = [x.transpose(1, 2) for x in inputs]
        rest = (backend.put(coin(40, 50)), None, None, 0, 0, "NHD", False, 0.1, True)
    options = (backend.name, None, None, None)
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = torch.library.opcheck(forward.attention, (*leaves, *rest, *options))
    assert set(results.values()) == {"SUCCESS"}

    arguments = (*inputs, *rest[:-1], True, *options)
    out, lse = forward.attention(*arguments)
    results = torch.library.opcheck(attention_backward, (out * 2, None, out, lse, *arguments))
    assert set(results.values()) == {"SUCCESS"}


@every_backward
def test_one_compiled_graph_gives_the_eager_gradients_at_every_length(backend):
    torch.compiler.reset()
    compiled = torch.compile(sageattn, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (150, 97):
        inputs, grad = qkv(tokens, tokens + 9), normal(1, 2, tokens, 64)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_all_same(found(backend, inputs, grad, compiled), found(backend, inputs, grad))


@every_backward
@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "offloaded", "autocast"])
def test_checkpointing_offloading_and_autocast_change_no_bit(backend, how):
    inputs, grad = [x.transpose(1, 2) for x in normal(3, 1, 150, 2, 64)], normal(1, 2, 150, 64)
    leaves = [backend.put(x).detach().requires_grad_() for x in inputs]

    def attend(*x):
        return sageattn(*x, backend=backend.name)

    with torch.autocast(backend.device.type, torch.float16, enabled=how == "autocast"):
        if how.endswith("reentrant"):
            out = checkpoint(attend, *leaves, use_reentrant=how == "reentrant")
        elif how == "offloaded":
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
                out = attend(*leaves)
        else:
            out = attend(*leaves)
        out.backward(backend.put(grad))
    assert_all_same([x.grad.cpu() for x in leaves], found(backend, inputs, grad))


@every_backward
def test_only_the_inputs_the_output_and_the_lse_are_kept(backend):
    inputs, kept = [backend.put(x).requires_grad_() for x in qkv()], []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x):
        results = sageattn(*inputs, return_lse=True, backend=backend.name)
    assert sorted(x.data_ptr() for x in kept) == sorted(x.data_ptr() for x in (*inputs, *results))


@every_backward
@pytest.mark.parametrize("name", ["attn_mask", "block_mask"])
@pytest.mark.parametrize("how", ["inference mode", "refilled"])
def test_bool_masks_that_torch_takes(backend, name, how):
    inputs, grad = qkv(), normal(1, 2, 150, 64)
    mask = coin(150, 333) if name == "attn_mask" else torch.tensor([True, False, True])
    expected = found(backend, inputs, grad, **{name: mask})
    with torch.inference_mode(how == "inference mode"):
        own = backend.put(mask).clone()

    def attend(*inputs, **options):
        out = sageattn(*inputs, **{name: own}, **options)
        if how == "refilled":
            own.fill_(False)
        return out

    assert_all_same(found(backend, inputs, grad, attend), expected)


def test_a_saved_mask_is_not_expanded():
    (q, k, v), kept = qkv(), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x):
        sageattn(q.requires_grad_(), k, v, attn_mask=coin(333).expand(1, 2, 150, 333))
    assert [x.untyped_storage().nbytes() for x in kept if x.dtype == torch.bool] == [333]


def test_one_input_alone_may_need_its_gradient():
    (q, k, v), grad = qkv(), normal(1, 2, 150, 64)
    (dv,) = gradients(lambda v: sageattn(q, k, v), [v], grad)
    assert_same_bits(dv, gradients(sageattn, (q, k, v), grad)[2])


def test_a_program_exported_without_gradients_gives_them():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return sageattn(q, k, v)

    inputs, grad = qkv(), normal(1, 2, 150, 64)
    program = torch.export.export(Attention(), inputs).module()
    assert_gradients(gradients(program, inputs, grad), exact(inputs, grad))


@pytest.mark.parametrize("name", ["attn_mask", "sm_scale"])
def test_other_gradients_are_refused_not_lost(name):
    options = {name: (normal(150, 333) if name == "attn_mask" else torch.tensor(0.1))}
    options[name].requires_grad_()
    with pytest.raises(UnsupportedError, match=f"{name} requires a gradient.*no_grad"):
        sageattn(*qkv(), **options)
    with torch.no_grad():
        assert not sageattn(*qkv(), **options).requires_grad


def test_a_masks_gradient_is_refused_when_compiled():
    torch.compiler.reset()
    with pytest.raises(UnsupportedError, match="attn_mask requires a gradient"):
        torch.compile(sageattn, backend="eager")(*qkv(), attn_mask=normal(333).requires_grad_())


def test_a_gradient_with_out_is_refused_when_compiled():
    torch.compiler.reset()
    q, k, v = qkv()
    with pytest.raises(UnsupportedError, match="a call with out= gives no gradients"):
        torch.compile(sageattn, backend="eager")(q, k.requires_grad_(), v, out=q)


def test_forward_mode_gradients_are_refused():
    q, k, v = qkv()
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="k requires a gradient in"):
        sageattn(q, forward_ad.make_dual(k, torch.ones_like(k)), v)


def test_torch_func_is_refused():
    q, k, v = qkv()
    with pytest.raises(UnsupportedError, match=r"q requires a gradient under torch\.func"):
        torch.func.grad(lambda q: sageattn(q, k, v).sum())(q)


def test_fp8_scores_are_refused_in_the_forward_pass():
    q, k, v = qkv()
    with pytest.raises(UnsupportedError, match="qk_dtype='fp8' gives no gradients"):
        sageattn(q.requires_grad_(), k, v, qk_dtype="fp8")


def test_density_is_refused_in_the_forward_pass():
    q, k, v = qkv(300, 300)
    with pytest.raises(UnsupportedError, match=r"gradient through density=0\.5"):
        sageattn(q.requires_grad_(), k, v, density=0.5)


@on_backends("triton")
def test_triton_is_refused_in_the_forward_pass(backend):
    with pytest.raises(UnsupportedError, match="backend 'triton' gives no gradients"):
        found(backend, qkv(), normal(1, 2, 150, 64))


def test_a_second_derivative_is_refused():
    q, k, v = qkv()
    (dq,) = torch.autograd.grad(sageattn(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(UnsupportedError, match="no second derivative"):
        dq.square().sum().backward()
