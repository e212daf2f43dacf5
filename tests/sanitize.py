"""Awkward calls for compute-sanitizer to watch:

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer python tests/sanitize.py hopper [--backward]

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

from gradient_support import ORDINARY, exact, gradients
from support import quantizing

from sageattn256 import sageattn, sageattn_varlen
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.core.recipe import BACKENDS, HEAD_DIMS, PV_DTYPES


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
    for side in (128, 64):
        blocks = torch.ones(-(-270 // side), -(-301 // side), dtype=torch.bool).tril(1)
        yield f"blocks of {side}", qkv(270, 301, width), {"block_mask": blocks, "block_size": side}
    yield "additive mask", qkv(67, 131, width), {"attn_mask": torch.randn(2, 67, 131).bfloat16()}
    q, k, v = qkv(139, 203, width - 8)
    yield "large logits", [q * 6, k * 6, v], {"attn_mask": torch.randn(139, 203).bfloat16()}
    yield "large logits, causal", [q * 6, k * 6, v], {"is_causal": True}
    yield "several waves", qkv(3, 140, width, heads=139), {}


def meaning(tensors, options):
    """The options for float64, which takes a block mask as a dense one."""
    if "block_mask" not in options:
        return options
    queries, keys = (torch.arange(x.shape[2]) // options["block_size"] for x in tensors[:2])
    return {"attn_mask": options["block_mask"][queries[:, None], keys]}


def errors(width, device, **choices):
    for name, tensors, options in calls(width):
        moved = {n: x.to(device) if torch.is_tensor(x) else x for n, x in options.items()}
        out, _ = sageattn(*(x.to(device) for x in tensors), return_lse=True, **moved, **choices)
        yield (
            name,
            relative_error(out.cpu(), exact_attention(*tensors, **meaning(tensors, options))),
        )

    if choices["backend"] == "hopper":
        tensors = [x.expand(3, -1, -1, -1) for x in qkv(193, 515, width)]
        with quantizing(early_heads=1, prepass_sms=2):
            out = sageattn(*(x.to(device) for x in tensors), **choices)
        yield "overlapping pre-pass", relative_error(out.cpu(), exact_attention(*tensors))

    # Pooling is exact where all queries are one.
    for queries, wanted in ((333, {"density": 0.3}), (77, {"max_error": 0.03})):
        q, k, v = qkv(1, 333, width - 8)
        tensors, mask = (q.repeat(1, 1, queries, 1), k, v + 1), torch.arange(333)[None] >= 40
        options = {"attn_mask": mask.to(device), "dense_tokens": slice(-9, None), **wanted}
        out = sageattn(*(x[:, :1].to(device) for x in tensors), **options, **choices)
        exact_out = exact_attention(*(x[:, :1] for x in tensors), attn_mask=mask)
        yield str(wanted), relative_error(out.cpu(), exact_out)

    tensors, cuts = qkv(235, 235, width), [0, 130, 130, 131, 235]
    packed = [x[0].transpose(0, 1).to(device) for x in tensors]
    starts = torch.tensor(cuts, dtype=torch.int32, device=device)
    out = sageattn_varlen(*packed, starts, starts, 130, 130, **choices).cpu().transpose(0, 1)
    each = [exact_attention(*(x[:, :, a:b] for x in tensors)) for a, b in pairwise(cuts)]
    yield "packed sequences", relative_error(out[None], torch.cat(each, 2))


def gradient_errors(width, device, **choices):
    """The largest of the three gradients' errors, for the same calls."""
    for name, tensors, options in calls(width):
        moved = {n: x.to(device) if torch.is_tensor(x) else x for n, x in options.items()}
        grad = torch.randn(tensors[0].shape).bfloat16()
        there = [x.to(device) for x in tensors]
        found = gradients(sageattn, there, grad, **moved, **choices)
        expected = exact(tensors, grad, **meaning(tensors, options))
        # One key leaves Q and K no gradient to compare with.
        pairs = list(zip(found, expected, strict=True))[2 * (name == "one token") :]
        yield f"{name}, backward", max(relative_error(x.cpu(), y) for x, y in pairs)

    tensors, cuts = qkv(235, 235, width), [0, 130, 130, 133, 235]
    grad = torch.randn(tensors[0].shape).bfloat16()
    starts = torch.tensor(cuts, dtype=torch.int32, device=device)

    def packed(*inputs):
        inputs = (x[0].transpose(0, 1).to(device) for x in inputs)
        out = sageattn_varlen(*inputs, starts, starts, 130, 130, **choices)
        return out.cpu().transpose(0, 1)[None]

    sequence = torch.bucketize(torch.arange(235), torch.tensor(cuts), right=True)
    expected = exact(tensors, grad, attn_mask=sequence[:, None] == sequence)
    errors = map(relative_error, gradients(packed, tensors, grad), expected)
    yield "packed sequences, backward", max(errors)


def main():
    parser = argparse.ArgumentParser(description="Awkward calls for compute-sanitizer to watch.")
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("--head-dim", type=int, nargs="+", choices=HEAD_DIMS, default=HEAD_DIMS)
    parser.add_argument("--pv-dtype", choices=PV_DTYPES, default="int8")
    parser.add_argument("--backward", action="store_true", help="differentiate the calls")
    args = parser.parse_args()
    device = "cpu" if args.backend == "reference" else "cuda"
    limit = max(ORDINARY) if args.backward else 0.045 if args.pv_dtype == "fp8" else 0.025

    torch.manual_seed(0)
    failed = 0
    for width in args.head_dim:
        each = gradient_errors if args.backward else errors
        for name, error in each(width, device, backend=args.backend, pv_dtype=args.pv_dtype):
            good = error <= limit
            failed += not good
            print("ok  " if good else "FAIL", f"head_dim {width}, {name}: {error:.2%}", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
