"""The kernels' argument. csrc/params.cuh has the same fields, and explains them."""

import ctypes
import struct

_POINTERS = "q k v out lse mask query_starts key_starts workspace"
_STRIDES = "q_strides k_strides v_strides out_strides mask_strides"
_OFFSETS = "tiles_at scales_at channels_at coverage_at live_at partials_at counters_at runs_done_at"
_COUNTS = (
    "batch heads kv_heads heads_a_kv_head queries keys head_dim packed_queries packed_keys "
    "query_blocks key_tiles mask_batches mask_heads mask_blocks live_cleared "
    "whole_items splits items mixed_heads early_planes early_runs late_runs staying causal"
)


class Params(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in _POINTERS.split()),
        *((name, ctypes.c_int64 * 4) for name in _STRIDES.split()),
        *((name, ctypes.c_int64) for name in _OFFSETS.split()),
        *((name, ctypes.c_int32) for name in _COUNTS.split()),
        ("scale", ctypes.c_float),
    )


class Arguments(ctypes.Structure):
    """What the driver takes: a list of pointers to arguments. Ours points just behind itself."""

    _fields_ = (("first", ctypes.c_uint64), ("params", Params))


# Fills in `first` and the pointers of Params, which are all that changes from call to call.
set_pointers = struct.Struct(f"{1 + len(_POINTERS.split())}Q").pack_into
