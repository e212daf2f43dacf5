"""The derivative of the operator: `torch.ops.sageattn256.attention_backward`, and its autograd."""

from collections import namedtuple
from collections.abc import Hashable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import backends
from ..core.problem import BackwardLaunch, Tensors
from ..errors import UnsupportedError
from ..utils.torch_private import is_in_func_transform
from . import checks, forward
from .sparse import Sparse

_SCHEMA = forward.attention._schema.arguments
# The forward operator's arguments. The dispatcher leaves out trailing ones that have their default.
Call: Any = cast(Any, namedtuple)(
    "Call",
    [x.name for x in _SCHEMA],
    defaults=[x.default_value for x in _SCHEMA if x.has_default_value()],
)
_RETURN_LSE = Call._fields.index("return_lse")
_MAX_PREPARED = 256
_prepared: dict[Hashable, tuple[BackwardLaunch | None, bool]] = {}


def wanted(name: str, x: Tensor) -> bool:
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


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what}, which sageattn cannot give; call it under torch.no_grad(), or use "
        "sageattn256.scaled_dot_product_attention",
        "gradients required",
    )


def attention(*call: Any) -> tuple[Tensor, Tensor]:
    """The operator, always with the LSE, which the backward pass needs."""
    return forward.attention(*call[:_RETURN_LSE], True, *call[_RETURN_LSE + 1 :])


def _options(call: Call) -> tuple[str | None, ...]:
    return call.backend, call.qk_dtype, call.pv_dtype, call.pv_accum_dtype


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Keeps what torch's attention keeps. Refuses now what the backward pass would have to."""
    call = Call(*inputs)
    if call.mask is not None and call.mask.requires_grad:
        raise _refusal("attn_mask requires a gradient")
    if call.density is not None:
        raise _refusal(f"an input requires a gradient through density={call.density}")
    backends.check_backward(*backends.select(call.q.device, *_options(call)))
    tensors = {name: x for name, x in call._asdict().items() if isinstance(x, Tensor)}
    ctx.save_for_backward(*output, *tensors.values())
    ctx.names, ctx.call = list(tensors), call._replace(**dict.fromkeys(tensors))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call = ctx.call._replace(**dict(zip(ctx.names, tensors, strict=True)))
    if not call.return_lse:  # the operator was called directly, as by an exported program
        d_lse, lse = None, attention(*call)[1]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    inputs = call.q, call.k, call.v
    if len({x.dtype for x in inputs}) > 1:  # the kernels take one dtype, and this changes no value
        call = call._replace(q=call.q.float(), k=call.k.float(), v=call.v.float())
        d_out, out = d_out.float(), out.float()
    results = attention_backward(d_out, d_lse, out, lse, *call)
    rest = (None,) * (len(ctx.needs_input_grad) - len(inputs))
    return *(result.to(x.dtype) for result, x in zip(results, inputs, strict=True)), *rest


def _empty_gradients(call: Call) -> tuple[Tensor, ...]:
    inputs = call.q, call.k, call.v
    strides = (checks.output_strides(x, call.layout) for x in inputs)
    return tuple(x.new_empty_strided(x.shape, own) for x, own in zip(inputs, strides, strict=True))


def _run(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    q, k, v, mask = call.q, call.k, call.v, call.mask
    dq, dk, dv = results = _empty_gradients(call)
    # Hooks on saved tensors may have moved these. The gradient of a sum is one number, expanded.
    if out.stride() != dq.stride() or out.data_ptr() % 16:
        out = torch.empty_like(dq).copy_(out)
    if d_out.stride(-1) != 1:
        d_out = d_out.contiguous()
    starts, sequences = [None, None], None
    if call.query_starts is not None:
        starts = [
            x.to(q.device, torch.int32).contiguous() for x in (call.query_starts, call.key_starts)
        ]
        sequences = (len(call.query_starts) - 1, call.max_queries, call.max_keys)
    d_lse = None if d_lse is None else d_lse.contiguous()
    tensors = Tensors._make((q, k, v, out, lse.contiguous(), mask, *starts, call.block_mask))
    gradients = tensors._replace(q=dq, k=dk, v=dv, out=d_out, lse=d_lse)

    signature = tuple(map(_form, (d_out, *call)))
    prepared = _prepared.get(signature)
    if prepared is None:
        if len(_prepared) >= _MAX_PREPARED:
            _prepared.clear()
        prepared = _prepared[signature] = _prepare(call, sequences, gradients)
    launch, fills_all = prepared
    if not fills_all:
        for result in results:
            result.zero_()
    if launch is not None:
        launch(tensors, gradients)
    return results


def _form(x: Any) -> Hashable:
    """All of an argument that a launch may depend on."""
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16 == 0
    return x


def _prepare(
    call: Call, sequences: tuple[int, int, int] | None, gradients: Tensors
) -> tuple[BackwardLaunch | None, bool]:
    """The launch, and whether it writes the gradients of all tokens."""
    q, k, v = call.q, call.k, call.v
    aligned = (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16 == 0
    how = (call.layout, call.causal, call.sm_scale, sequences, aligned)
    sparse = Sparse(call.block_mask, call.block_q, call.block_k)
    problem = checks.describe(q, k, v, call.mask, *how, sparse)
    name, precision = backends.select(q.device, *_options(call))
    backends.check_backward(name, precision)
    if problem is None:
        return None, False
    gradient_problem = checks.describe_gradients(problem, gradients, call.layout)
    launch = backends.prepare_backward(name, problem, gradient_problem, precision)
    return launch, not problem.packed and problem.keys == checks.as_hnd(k, call.layout).shape[2]


def _fake(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    return _empty_gradients(Call(*arguments))


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise UnsupportedError(
        "sageattn has no second derivative; use torch's attention with its math backend",
        "gradients required",
    )


_NAME = "sageattn256::attention_backward"
torch.library.define(
    _NAME,
    f"(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, {forward.ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor)",
    tags=forward.TAGS,
)
torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, _fake)
torch.library.register_autograd(_NAME, _refuse_second_derivative)
torch.library.register_autograd("sageattn256::attention", _differentiate, setup_context=_save)
attention_backward = torch.ops.sageattn256.attention_backward.default
