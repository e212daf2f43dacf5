"""`patch_comfyui`: quantized attention for one ComfyUI model."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...profile import Profile, as_profile
from ...router import Router
from ...stats import Stats
from .call_order import CallOrder

logger = logging.getLogger("sageattn256")

SLOT = "optimized_attention_override"
KEY = "sageattn256"  # of our wrappers, and of the forward pass in `transformer_options`
NO_CALLS = (
    "No attention call arrived: a later node replaced the attention override,"
    " or this model does not use it."
)

Attention = Callable[..., Tensor]


def patch_comfyui(
    model: Any,
    *,
    always: bool = False,
    exact_first_steps: int = 0,
    exact_last_steps: int = 0,
    profile: Profile | str | os.PathLike[str] | None = None,
    denoiser: str | None = None,
    on_sampled: Callable[[Stats], object] | None = None,
    **sageattn_options: str | None,
) -> Any:
    """A clone of `model`, a ComfyUI ModelPatcher, with quantized attention.

    Args:
        always: quantize also where ComfyUI's own attention is faster.
        exact_first_steps, exact_last_steps: steps of each sampling that stay exact.
        profile: each layer's precision from `tune`, or the path of a saved one.
        denoiser: which of the profile's models this is, if it has several.
        on_sampled: is given the counts of each sampling when it ends. They are logged as well.
        sageattn_options: `backend`, `qk_dtype`, `pv_dtype` and `pv_accum_dtype` of `sageattn`.
    """
    exact_steps = exact_first_steps, exact_last_steps
    if not all(isinstance(steps, int) and steps >= 0 for steps in exact_steps):
        raise ValueError(f"the numbers of exact steps must be 0 or more, got {exact_steps}")
    router = Router(always=always, strict=False, stats=Stats(), **sageattn_options)
    order = None
    if profile is not None:
        router.refuse_precision_options()
        order = CallOrder(as_profile(profile), denoiser)
    elif denoiser is not None:
        raise ValueError(
            f"denoiser={denoiser!r} names a part of a profile, but there is no profile"
        )

    clone = model.clone()
    options = clone.model_options.setdefault("transformer_options", {})
    earlier = options.get(SLOT)
    if isinstance(earlier, _Override):  # or it would quantize what this one keeps exact
        earlier = earlier.earlier
    override = options[SLOT] = _Override(router, order, exact_steps, earlier, on_sampled)
    for kind, wrapper in {"apply_model": override.forward, "outer_sample": override.sample}.items():
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    return clone


@dataclass
class _Forward:
    """One forward pass. It travels in `transformer_options`, so threads do not share it."""

    override: "_Override"  # whose settings apply
    keep_exact: str | None
    calls: int = 0


@dataclass(eq=False)
class _Override:
    router: Router
    order: CallOrder | None
    exact_steps: tuple[int, int]
    earlier: Attention | None
    on_sampled: Callable[[Stats], object] | None

    def __deepcopy__(self, memo: dict[int, object]) -> "_Override":
        """Later nodes deep-copy the slot but share the wrappers, and the two must stay a pair."""
        return self

    def sample(self, executor: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps one run of a sampler."""
        stats = self.router.stats = Stats()
        result = executor(*args, **kwargs)
        if stats.quantized or stats.exact:
            logger.info("[sageattn256] %s", stats)
        else:
            logger.warning("[sageattn256] %s", NO_CALLS)
        if self.on_sampled is not None:
            self.on_sampled(stats)
        return result

    def forward(
        self,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Any,
        c_crossattn: Any,
        control: Any,
        transformer_options: dict[str, Any],
        **kwargs: Any,
    ) -> Tensor:
        """Wraps one forward pass of the model."""
        forward = self._begin(executor.class_obj.current_patcher, transformer_options)
        transformer_options[KEY] = forward
        try:
            out = executor(x, t, c_concat, c_crossattn, control, transformer_options, **kwargs)
        finally:
            transformer_options.pop(KEY, None)
        if forward.override.order is not None:
            forward.override.order.end_forward(forward.calls)
        return out

    def _begin(self, running: Any, transformer_options: dict[str, Any]) -> _Forward:
        """A guider of two models, as Ideogram 4's is, runs both with the first one's options.

        So the settings are taken from the ModelPatcher that is running, which may not be ours.
        """
        wrappers = [] if running is None else running.get_wrappers("apply_model", KEY)
        if not wrappers:
            return _Forward(replace(self, order=None), "a second model, without this node")
        override = wrappers[0].__self__
        override.router.stats = self.router.stats  # only the first model's `sample` is called
        return _Forward(override, _exact_step(transformer_options, *override.exact_steps))

    # A compiled block is reused for every layer, and could not hold each one's place in the order.
    @torch.compiler.disable
    def __call__(self, func: Attention, *args: Any, **kwargs: Any) -> Tensor:
        forward = (kwargs.get("transformer_options") or {}).get(KEY)
        override, position, keep_exact = self, None, None
        if forward is not None:
            override, position, keep_exact = forward.override, forward.calls, forward.keep_exact
            forward.calls += 1
        reached = False

        def attention(*args: Any, **kwargs: Any) -> Tensor:
            nonlocal reached
            reached = True
            out = override._attend(position, keep_exact, *args, **kwargs)
            return func(*args, **kwargs) if out is None else out

        if self.earlier is None:
            return attention(*args, **kwargs)
        # It goes first, with us as its function: it may change the inputs, as regional prompts do.
        out = self.earlier(attention, *args, **kwargs)
        if not reached:
            override._attend(position, "taken by another attention node", *args, **kwargs)
        return out

    def _attend(
        self,
        position: int | None,
        keep_exact: str | None,
        /,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        low_precision_attention: bool = True,
        **for_other_backends: Any,
    ) -> Tensor | None:
        """ComfyUI's attention function, but None where the call is to stay exact."""
        if not skip_reshape:
            head_dim = q.size(-1) // heads
            q, k, v = (x.reshape(len(x), -1, x.size(-1) // head_dim, head_dim) for x in (q, k, v))
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if mask is not None and mask.ndim == 3:
            mask = mask[:, None]  # ComfyUI's first axis is the batch, where torch's is the heads
        if not low_precision_attention or attn_precision == torch.float32:
            keep_exact = keep_exact or "the model asks for full precision"

        precision = None
        layer = "outside the model" if position is None else f"call.{position}"
        if self.order is not None and position is None:
            keep_exact = keep_exact or "not in the profile"
        elif self.order is not None and position is not None:
            layer, precision = self.order.lookup(position, q.size(-3), q.size(-1))
            if precision is None:
                keep_exact = keep_exact or "the profile's choice"

        out = self.router.attend(
            q,
            k,
            v,
            mask,
            scale=scale,
            enable_gqa=enable_gqa,
            layer=layer,
            precision=precision,
            keep_exact=keep_exact,
        )
        return out if out is None or skip_output_reshape else out.transpose(1, 2).flatten(2)


def summary(stats: Stats) -> str:
    """A few short lines to show on a node. No name from a profile is in them: it may be HTML."""
    if not stats.quantized and not stats.exact:
        return NO_CALLS
    exact = [f"{calls} exact: {reason}" for reason, calls in stats.exact.items()]
    return "\n".join([f"{stats.quantized} quantized", *exact])


def _exact_step(transformer_options: dict[str, Any], first: int, last: int) -> str | None:
    """Why this forward pass stays exact, if it does.

    ComfyUI tells the noise level and not the step, so the step is the one with the nearest level.
    """
    if not first and not last:
        return None
    schedule, sigmas = (transformer_options.get(key) for key in ("sample_sigmas", "sigmas"))
    if schedule is None or sigmas is None:
        return "the sampler does not tell the step"
    levels = schedule[:-1].float().cpu()  # the last level is where the last step ends
    step = int((levels - float(sigmas.max())).abs().argmin())
    if step < first:
        return "early step"
    return "late step" if step >= len(levels) - last else None
