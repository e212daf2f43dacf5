// Arithmetic instructions, and reductions over a warp's lanes.
#pragma once
#include "ptx/target.cuh"
#include "types.cuh"

namespace ptx {

DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float sqrt(float x) {
  float y;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Zero where the result would be denormal, which makes it one instruction.
DEVICE float flushed_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Unlike fmaxf, this passes NaN on.
DEVICE float max_nan(float a, float b) {
  float y;
#if TURING
  asm("{ .reg .pred nan; .reg .f32 most; setp.nan.f32 nan, %1, %2; max.f32 most, %1, %2;\n"
      "selp.f32 %0, 0f7fffffff, most, nan; }"
      : "=f"(y)
      : "f"(a), "f"(b));
#else
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
#endif
  return y;
}

DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
  u32 y;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(y) : "r"(a), "r"(b), "r"(c));
  return y;
}

// Reductions of integers over a whole warp.
#if TURING
template <class Op>
DEVICE u32 butterfly(u32 x, Op op) {
  UNROLL
  for (int bit = 1; bit < 32; bit *= 2) x = op(x, __shfl_xor_sync(kWholeWarp, x, bit));
  return x;
}
DEVICE u32 warp_sum(u32 x) {
  return butterfly(x, [](u32 a, u32 b) { return a + b; });
}
DEVICE u32 warp_max(u32 x) {
  return butterfly(x, [](u32 a, u32 b) { return max(a, b); });
}
DEVICE u32 warp_min(u32 x) {
  return butterfly(x, [](u32 a, u32 b) { return min(a, b); });
}
DEVICE u32 warp_or(u32 x) {
  return butterfly(x, [](u32 a, u32 b) { return a | b; });
}
#else
DEVICE u32 warp_sum(u32 x) { return __reduce_add_sync(kWholeWarp, x); }
DEVICE u32 warp_max(u32 x) { return __reduce_max_sync(kWholeWarp, x); }
DEVICE u32 warp_min(u32 x) { return __reduce_min_sync(kWholeWarp, x); }
DEVICE u32 warp_or(u32 x) { return __reduce_or_sync(kWholeWarp, x); }
#endif

// Hides where a value came from, so that what follows from it is computed again here instead of
// being held in registers.
template <class T>
DEVICE T opaque(T x) {
  asm volatile("" : "+r"(x));
  return x;
}

DEVICE i64 opaque(i64 x) {
  asm volatile("" : "+l"(x));
  return x;
}

template <class T>
DEVICE T* opaque(T* x) {
  asm volatile("" : "+l"(x));
  return x;
}

// As lane_index(), but from another register. What follows from it is then not shared with other
// code, and takes no registers in between.
DEVICE u32 fresh_lane_index() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// A value in a register of its own, by adding a zero that the assembler cannot see: all our grids
// are flat. It would otherwise copy a word that lies in two groups of registers anew for each use.
DEVICE u32 copy(u32 x) { return x + blockIdx.y; }

// Keeps the compiler from putting off the work on a value.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)); }

// The assembler moves no load across this, where it would otherwise hoist them until it spills.
DEVICE void schedule_fence() { __syncwarp(); }

// Nor does it move arithmetic across this, an event that only a profiler would count.
DEVICE void arithmetic_fence() { asm volatile("pmevent 0;" ::: "memory"); }

}  // namespace ptx

struct Sum {
  DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct MaxNan {
  DEVICE float operator()(float a, float b) const { return ptx::max_nan(a, b); }
};

// Combines each of N values over N neighbouring lanes. Lane i of those gets value i, which takes
// fewer shuffles than giving all to all.
template <class Op, int N>
DEVICE float scatter_across_lanes(const float (&x)[N]) {
  if constexpr (N == 1) {
    return x[0];
  } else {
    const bool upper = lane_index() & N / 2;
    float kept[N / 2];
    UNROLL
    for (int i = 0; i < N / 2; ++i) {
      const float given = upper ? x[i] : x[i + N / 2];
      kept[i] = Op()(upper ? x[i + N / 2] : x[i], __shfl_xor_sync(kWholeWarp, given, N / 2));
    }
    return scatter_across_lanes<Op>(kept);
  }
}

// Combines the lanes whose indices differ in the bits from kFirst up to, but without, kEnd.
template <class Op, int kEnd = 32, int kFirst = 1>
DEVICE float across_lanes(float x) {
  UNROLL
  for (int bit = kFirst; bit < kEnd; bit *= 2) x = Op()(x, __shfl_xor_sync(kWholeWarp, x, bit));
  return x;
}
