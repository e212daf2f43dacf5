"""Buffers, grids and arguments for the Triton kernels."""

import math

import torch
import triton

from . import kernels
from .config import CONFIG, hardware
from .plan import DecodePlan, static_splits

# Shared memory that the compiler takes besides the buffers, to change the layout of an output.
SCRATCH_BYTES = 16 * 1024
# Triton's default depends on its release and on the environment.
FUSED = {"enable_fp_fusion": True}


def fill_plan(plan: DecodePlan, kv_lengths: torch.Tensor) -> None:
    kernels.plan_kernel[(len(plan.share_map),)](
        kv_lengths, plan.share_map, plan.request_map, len(kv_lengths),
        TILE=plan.tile, REQUEST_COST=plan.request_cost, BLOCK=256,
    )  # fmt: skip


def program_shape(rows: int, head_dim: int, shared_bytes: int) -> dict[str, int]:
    """Query rows, warps and pipeline stages for a KV head that has `rows` query rows."""

    def buffers_that_fit(block: int) -> int:
        return (shared_bytes - SCRATCH_BYTES) // ((block + 2 * CONFIG.tile) * head_dim * 2)

    # A matrix instruction takes at least 16 rows. Each further block of rows reads K and V again.
    block = 32 if rows > 16 and buffers_that_fit(32) >= 2 else 16
    buffers = min(CONFIG.buffers * 256 // head_dim, buffers_that_fit(block))
    # Four warps have too few registers for 32 rows of 256 channels.
    warps = 8 if (block, head_dim) == (32, 256) else CONFIG.warps
    return {"ROWS": block, "num_warps": warps, "num_stages": buffers + 1}


def attend(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    kv_lengths: torch.Tensor,
    sm_scale: float,
    plan: DecodePlan | None,
) -> torch.Tensor:
    """Attend over NHD views of the caches. Without a plan the schedule is static."""
    batch, q_len, heads, head_dim = q.shape
    page_count, page_size, kv_heads, _ = k_cache.shape
    group, capacity = heads // kv_heads, page_table.shape[1] * page_size
    if plan is None:
        splits = static_splits(batch * kv_heads, capacity, q.device)
        shares = batch * splits
        share_map = request_map = kv_lengths.new_empty(1)  # never read
    else:
        splits, shares = 0, len(plan.share_map)
        share_map, request_map = plan.share_map, plan.request_map

    partial_out = q.new_empty((shares + batch, q_len, heads, head_dim), dtype=torch.float32)
    partial_lse = q.new_empty((shares + batch, q_len, heads), dtype=torch.float32)
    out = q.new_empty(q.shape)
    gpu = hardware(q.device)
    dependent = gpu.has_dependent_launch

    shape = program_shape(q_len * group, head_dim, gpu.shared_bytes)
    kernels.attend_kernel[(shares * kv_heads * triton.cdiv(q_len * group, shape["ROWS"]),)](
        q, k_cache, v_cache, page_table, kv_lengths, share_map, request_map,
        partial_out, partial_lse, q.stride()[:3], k_cache.stride()[:3], v_cache.stride()[:3],
        page_table.stride(0), capacity, page_count, page_size.bit_length() - 1,
        q_len, heads, group, splits, sm_scale * math.log2(math.e),
        HEAD_DIM=head_dim, TILE=CONFIG.tile,
        DEPENDENT=dependent, launch_pdl=dependent, **shape, **FUSED,
    )  # fmt: skip

    kernels.merge_kernel[(batch * q_len * heads,)](
        partial_out, partial_lse, kv_lengths, request_map, out, q_len * heads, splits,
        HEAD_DIM=head_dim, TILE=CONFIG.tile, MERGED_SPLITS=CONFIG.merged_splits,
        DEPENDENT=dependent, launch_pdl=dependent, num_stages=1,
        # Given no limit, ptxas aims at 32 registers and waits for each split before the next load.
        maxnreg=128, **FUSED,
    )  # fmt: skip
    return out
