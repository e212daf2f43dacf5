"""The derivative of the operator: `torch.ops.sageattn256.attention_backward`, and its autograd."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import backends
from ..core.problem import VECTOR_BYTES, BackwardLaunch
from ..errors import UnsupportedError
from ..utils.torch_private import is_in_func_transform
from ..utils.tracing import replaced
from . import checks, forward
from .arguments import PACKED, SCHEMA, Arguments, Signature, signature_of
from .sparse import shown_selection


def needs_gradient(name: str, x: Tensor) -> bool:
    """Whether autograd will ask for this argument's gradient. Raises if there is none to give."""
    if forward_ad.unpack_dual(x).tangent is not None:
        raise _refusal(f"{name} requires a gradient in forward mode")
    if not (x.requires_grad and torch.is_grad_enabled()):
        return False
    if name not in ("q", "k", "v"):
        raise _refusal(f"{name} requires a gradient")
    if is_in_func_transform():
        raise _refusal(f"{name} requires a gradient under torch.func")
    return True


def refuse_gradient_with_out(name: str, x: Tensor) -> None:
    """A call with `out` has no derivative, as with torch's own functions."""
    if x.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"a call with out= gives no gradients, but {name} has requires_grad=True; omit out=, "
            "or call it under torch.no_grad()",
            "gradients required",
        )


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what}, which sageattn cannot give; call it under torch.no_grad(), or use "
        "sageattn256.scaled_dot_product_attention",
        "gradients required",
    )


def attention_with_lse(call: Arguments) -> tuple[Tensor, Tensor]:
    """The forward operator, always with the LSE, which the backward pass needs."""
    return forward.attention(*replaced(call, return_lse=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Save the inputs, output and LSE. Refuse now what the backward pass could not do."""
    call = Arguments(*inputs)
    if call.mask is not None and call.mask.requires_grad:
        raise _refusal("attn_mask requires a gradient")
    if given := shown_selection(call.density, call.max_error):
        raise _refusal(f"an input requires a gradient through {given}")
    backends.check_backward(*forward.select(call, call.q.device))
    tensors = {name: x for name, x in call._asdict().items() if isinstance(x, Tensor)}
    ctx.save_for_backward(*output, *map(_kept, tensors.values()))
    ctx.names, ctx.call = list(tensors), replaced(call, **dict.fromkeys(tensors))
    ctx.set_materialize_grads(False)


def _kept(x: Tensor) -> Tensor:
    """Bool masks and sequence starts are saved as copies, with their broadcast axes unexpanded.

    torch converts a bool mask, so its callers may refill one before the backward pass, or make it
    under `inference_mode`.
    """
    if x.is_floating_point():
        return x
    return x[tuple(slice(1 if step == 0 else None) for step in x.stride())].clone().expand(x.shape)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call = ctx.call._replace(**dict(zip(ctx.names, tensors, strict=True)))
    if not call.return_lse:  # the operator was called directly, as by an exported program
        d_lse, lse = None, attention_with_lse(call)[1]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    inputs = call.q, call.k, call.v
    if len({x.dtype for x in inputs}) > 1:  # the kernels take one dtype, and this changes no value
        call = call._replace(q=call.q.float(), k=call.k.float(), v=call.v.float())
        d_out, out = d_out.float(), out.float()
    results = attention_backward(d_out, d_lse, out, lse, *call)
    rest = (None,) * (len(ctx.needs_input_grad) - len(inputs))
    return *(result.to(x.dtype) for result, x in zip(results, inputs, strict=True)), *rest


def _empty_gradients(call: Arguments) -> tuple[Tensor, ...]:
    inputs = call.q, call.k, call.v
    strides = (checks.output_strides(x, call.layout) for x in inputs)
    return tuple(x.new_empty_strided(x.shape, own) for x, own in zip(inputs, strides, strict=True))


def _run(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    call = Arguments(*arguments)
    dq, dk, dv = results = _empty_gradients(call)
    # Hooks on saved tensors may have moved `out`. A sum's gradient is one number, expanded.
    if out.stride() != dq.stride() or out.data_ptr() % VECTOR_BYTES:
        out = torch.empty_like(dq).copy_(out)
    if d_out.stride(-1) != 1:
        d_out = d_out.contiguous()
    if call.layout == PACKED:
        call = forward.with_starts_on_device(call)
    d_lse = None if d_lse is None else d_lse.contiguous()
    tensors = forward.tensors_of(call, out, lse.contiguous())
    gradients = tensors._replace(q=dq, k=dk, v=dv, out=d_out, lse=d_lse)

    d_out_is_aligned = d_out.data_ptr() % VECTOR_BYTES == 0
    launch, fills_all = _prepared(signature_of(call), d_out.stride(), d_out_is_aligned)
    if not fills_all:
        for result in results:
            result.zero_()
    if launch is not None:
        launch(tensors, gradients)
    return results


@lru_cache(maxsize=256)
def _prepared(
    signature: Signature, d_out_strides: tuple[int, ...], d_out_is_aligned: bool
) -> tuple[BackwardLaunch | None, bool]:
    """The launch, and whether it writes the gradients of all tokens."""
    problem, call = checks.problem_of(signature), signature.on_meta()
    backend, precision = forward.select(call, signature.devices()["q"])
    backends.check_backward(backend, precision)
    if problem is None:
        return None, False
    gradient_problem = checks.gradient_problem_of(problem, call, d_out_strides, d_out_is_aligned)
    launch = backends.prepare_backward(backend, problem, gradient_problem, precision)
    keys = checks.as_hnd(call.k, call.layout).shape[2]
    return launch, not problem.packed and problem.keys == keys


def _fake(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    return _empty_gradients(Arguments(*arguments))


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise UnsupportedError(
        "sageattn has no second derivative; use torch's attention with its math backend",
        "gradients required",
    )


_NAME = "sageattn256::attention_backward"
torch.library.define(
    _NAME,
    f"(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
    tags=forward.TAGS,
)
torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, _fake)
torch.library.register_autograd(_NAME, _refuse_second_derivative)
torch.library.register_autograd("sageattn256::attention", _differentiate, setup_context=_save)
attention_backward = torch.ops.sageattn256.attention_backward.default
