"""Awkward calls for compute-sanitizer to watch:

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --report-api-errors no python tests/sanitize.py hopper

Without torch's caching every tensor is its own allocation, so a stray access leaves it. Run the
script once without the sanitizer first, to fill the kernel cache. Inputs and the float64 answer
are made on the CPU, which leaves the sanitizer little to slow down but our own kernels.
"""

import argparse
import sys
from itertools import pairwise
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import quantizing

from sageattn256 import sageattn, sageattn_varlen
from sageattn256.accuracy import exact_attention, relative_error
from sageattn256.recipe import BACKENDS, HEAD_DIMS, PV_DTYPES


def qkv(queries, keys, head_dim, heads=2):
    return [
        torch.randn(1, h, n, head_dim).bfloat16()
        for h, n in ((heads, queries), (1, keys), (1, keys))
    ]


def calls(width):
    """Each call's name, tensors and options."""
    yield "ragged", qkv(193, 259, width - 8), {}
    yield "one token", qkv(1, 1, width), {}
    yield "odd head_dim", qkv(33, 65, width - 1), {}
    yield "causal", qkv(270, 131, width), {"is_causal": True}
    yield "split keys", qkv(3, 4099, width), {}
    yield "padding mask", qkv(70, 301, width), {"attn_mask": torch.arange(301) >= 140}
    segments = (torch.arange(401)[:, None] >= 200) == (torch.arange(403) >= 260)
    yield "dense mask", qkv(401, 403, width, heads=1), {"attn_mask": segments}
    yield "additive mask", qkv(67, 131, width), {"attn_mask": torch.randn(2, 67, 131).bfloat16()}
    yield "several waves", qkv(3, 140, width, heads=139), {}


def errors(width, device, **choices):
    for name, tensors, options in calls(width):
        moved = {n: x.to(device) if torch.is_tensor(x) else x for n, x in options.items()}
        out, _ = sageattn(*(x.to(device) for x in tensors), return_lse=True, **moved, **choices)
        yield name, relative_error(out.cpu(), exact_attention(*tensors, **options))

    if choices["backend"] == "hopper":
        tensors = [x.expand(3, -1, -1, -1) for x in qkv(193, 515, width)]
        with quantizing(early_heads=1, prepass_sms=2):
            out = sageattn(*(x.to(device) for x in tensors), **choices)
        yield "overlapping pre-pass", relative_error(out.cpu(), exact_attention(*tensors))

    tensors, cuts = qkv(235, 235, width), [0, 130, 130, 131, 235]
    packed = [x[0].transpose(0, 1).to(device) for x in tensors]
    starts = torch.tensor(cuts, dtype=torch.int32, device=device)
    out = sageattn_varlen(*packed, starts, starts, 130, 130, **choices).cpu().transpose(0, 1)
    each = [exact_attention(*(x[:, :, a:b] for x in tensors)) for a, b in pairwise(cuts)]
    yield "packed sequences", relative_error(out[None], torch.cat(each, 2))


def main():
    parser = argparse.ArgumentParser(description="Awkward calls for compute-sanitizer to watch.")
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("--head-dim", type=int, nargs="+", choices=HEAD_DIMS, default=HEAD_DIMS)
    parser.add_argument("--pv-dtype", choices=PV_DTYPES, default="int8")
    args = parser.parse_args()
    device = "cpu" if args.backend == "reference" else "cuda"
    limit = 0.045 if args.pv_dtype == "fp8" else 0.025

    torch.manual_seed(0)
    failed = 0
    for width in args.head_dim:
        for name, error in errors(width, device, backend=args.backend, pv_dtype=args.pv_dtype):
            good = error <= limit
            failed += not good
            print("ok  " if good else "FAIL", f"head_dim {width}, {name}: {error:.2%}", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
