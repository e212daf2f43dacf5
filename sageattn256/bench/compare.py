"""Time and error of several contenders on one case."""

import math
from collections.abc import Mapping

import torch

from ..capture import Capture
from ..core.accuracy import exact_attention, relative_error
from .contenders import Contender
from .memory import peak_bytes
from .settings import Row
from .timing import RUN_MS, error_text, surviving

# Rounds, and milliseconds per run. In short runs all contenders share the GPU's clock, as attention
# does with the rest of a model. In long ones each gets the clock that its own power draw allows.
SHORT_RUNS, LONG_RUNS = (15, RUN_MS), (3, 400.0)
SAMPLE = (4, 128)  # the heads, and the query rows of each, that an error is taken over


def compare(
    case: Capture,
    contenders: Mapping[str, Contender],
    *,
    ceiling: float | None = None,
    elsewhere: Mapping[str, tuple[Contender, Capture]] | None = None,
    runs: tuple[int, float] = SHORT_RUNS,
    sample: tuple[int, int] = SAMPLE,
) -> Row:
    """One row of results. Ratios are speed-ups over the first contender.

    `elsewhere` are further contenders, each with a case of its own that has the same sizes.
    """
    entries = {name: (contender, case) for name, contender in contenders.items()}
    entries |= elsewhere or {}

    calls, errors, peaks, failures = {}, {}, {}, {}
    for name, (contender, inputs) in entries.items():
        try:
            call = contender(inputs)
            errors[name] = sampled_error(call(), inputs, sample)
            peaks[name] = peak_bytes(call, case.q.device)  # of a second call, after any set-up
            calls[name] = call
        except Exception as error:  # it is shown in this contender's cell
            failures[name] = error_text(error)
    times, late_failures = surviving(calls, case.q.device, *runs)
    failures |= late_failures
    baseline = times.get(next(iter(entries)))

    def result(name: str) -> Row:
        if name in failures:
            return {"failure": failures[name]}
        tops = 1e-9 * operations(case) / times[name]
        return {
            "ms": times[name],
            "tops": tops,
            "ceiling_share": ceiling and tops / ceiling,
            "ratio": baseline and baseline / times[name],
            "error": errors[name],
            "peak_bytes": peaks[name],
        }

    return {
        "case": case.layer,
        "shape": list(case.q.shape),
        "keys": case.k.shape[2],
        "causal": case.is_causal,
        "ceiling_tops": ceiling,
        "results": {name: result(name) for name in entries},
    }


def operations(case: Capture) -> int:
    """Multiplications and additions in both products. A mask takes none off; `is_causal` does."""
    batch, heads, queries, head_dim = case.q.shape
    keys = case.k.shape[2]
    pairs = queries * keys
    if case.is_causal:
        diagonal = min(queries, keys)
        pairs = diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys
    return 4 * batch * heads * pairs * head_dim


def sampled_error(
    out: torch.Tensor, case: Capture, sample: tuple[int, int] = SAMPLE
) -> float | None:
    """Relative error against float64, on heads and query rows spread from first to last.

    None if any of the output is not finite.
    """
    batch, heads, queries, _ = case.q.shape
    _, key_heads, keys, _ = case.k.shape
    rows = torch.tensor(_spread(queries, sample[1]), device=out.device)
    found, expected = [], []
    for index in _spread(batch * heads, sample[0]):
        entry, head = divmod(index, heads)
        key_head = head // (heads // key_heads)
        mask = case.attn_mask
        if mask is not None:
            mask = mask.expand(batch, heads, queries, keys)[entry, head, rows]
        inputs = (case.q[entry, head, rows], case.k[entry, key_head], case.v[entry, key_head])
        q, k, v = (x[None, None] for x in inputs)
        exact = exact_attention(
            q,
            k,
            v,
            is_causal=case.is_causal,
            sm_scale=case.sm_scale,
            attn_mask=mask,
            positions=rows,
        )
        expected.append(exact[0, 0])
        found.append(out[entry, head, rows])
    error = relative_error(torch.cat(found), torch.cat(expected))
    return error if math.isfinite(error) and out.isfinite().all() else None


def _spread(size: int, most: int) -> list[int]:
    return sorted({step * (size - 1) // (most - 1) for step in range(most)})
