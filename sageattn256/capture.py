"""A capture: the inputs of one attention call as a safetensors file, to replay in a bug report."""

import json
import os
from dataclasses import dataclass

import torch

from .utils.files import replacing

FORMAT = "sageattn256-capture"
VERSION = "1"


@dataclass(frozen=True, eq=False)
class Capture:
    """One call's inputs. Q, K and V are HND, and the rest is as in `sageattn`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    attn_mask: torch.Tensor | None = None
    is_causal: bool = False
    sm_scale: float | None = None
    layer: str = ""

    def copy(self, device: torch.device | str) -> "Capture":
        """A dense copy: a view would keep alive, or save, the whole fused tensor behind it."""

        def own(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(device, memory_format=torch.contiguous_format, copy=True)

        mask = self.attn_mask
        if mask is not None:  # an expanded axis is stored once
            mask = own(mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())])
        q, k, v = map(own, (self.q, self.k, self.v))
        return Capture(q, k, v, mask, self.is_causal, self.sm_scale, self.layer)

    def save(self, path: str | os.PathLike[str]) -> None:
        from safetensors.torch import save_file

        dense = self.copy("cpu")
        tensors = {"q": dense.q, "k": dense.k, "v": dense.v}
        if dense.attn_mask is not None:
            tensors["attn_mask"] = dense.attn_mask
        metadata = {
            "format": FORMAT,
            "version": VERSION,
            "layer": self.layer,
            "is_causal": json.dumps(self.is_causal),
            "sm_scale": json.dumps(self.sm_scale),
        }
        with replacing(path) as draft:
            draft.touch()
            usual = draft.stat().st_mode
            save_file(tensors, draft, metadata)  # leaves a file that only its owner can read
            draft.chmod(usual)


def load(path: str | os.PathLike[str]) -> Capture:
    """The capture in this file, on the CPU. Raises ValueError if the file holds something else."""
    from safetensors import SafetensorError, safe_open

    try:
        # Python's own error names the path and the cause, for a folder or a forbidden file too.
        with open(path, "rb"), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"its metadata lacks format={FORMAT!r}")
            if metadata.get("version") != VERSION:
                raise ValueError(
                    f"its version is {metadata.get('version')!r},"
                    f" and this sageattn256 reads version {VERSION}"
                )
            names = file.keys()
            q, k, v = (file.get_tensor(name) for name in "qkv")
            mask = file.get_tensor("attn_mask") if "attn_mask" in names else None
        if not q.ndim == k.ndim == v.ndim == 4:
            shapes = [tuple(tensor.shape) for tensor in (q, k, v)]
            raise ValueError(f"q, k and v must have four dimensions, got {shapes}")
        is_causal, sm_scale = _options(metadata)
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"cannot read {path} as a capture: {error}") from None
    return Capture(q, k, v, mask, is_causal, sm_scale, metadata.get("layer", ""))


def _options(metadata: dict[str, str]) -> tuple[bool, float | None]:
    is_causal, sm_scale = metadata.get("is_causal", "false"), metadata.get("sm_scale", "null")
    if is_causal not in ("true", "false"):
        raise ValueError(f"is_causal must be true or false, got {is_causal!r}")
    try:
        return is_causal == "true", None if sm_scale == "null" else float(sm_scale)
    except ValueError:
        raise ValueError(f"sm_scale must be a number or null, got {sm_scale!r}") from None
