// One warp's matrix product: 16 rows by 8 columns, 32 bytes deep. Registers are untyped words.
#pragma once
#include "ptx/target.cuh"
#include "types.cuh"
#if TURING
#include "ptx/mma_turing.cuh"
#endif

namespace ptx {

// Four matrices of 8 rows by 16 bytes. Each lane gives the address of one row.
DEVICE void load_matrices(u32 (&to)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

// Transposes a matrix of 8 x 8 numbers of 16 bits, of which lane 4g + t holds row g's pair t.
DEVICE u32 transpose_matrix(u32 pair) {
  u32 transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
  return transposed;
}

// Ends a basic block, by a branch that no shared address takes. Within one, the assembler starts
// loads so early that it runs out of registers.
DEVICE void end_block(u32 any_address) {
  asm volatile("{ .reg .pred never; setp.eq.u32 never, %0, 0xfffffff0;\n"
               "again: @never nanosleep.u32 1; @never bra.uni again; }" ::"r"(any_address)
               : "memory");
}

#if !TURING
// d += a * b. With kHalf, d is two words of float16 pairs; else four of int32 or float32.
template <Format kFormat, bool kHalf>
DEVICE void mma(u32* d, const u32* a, const u32* b) {
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])
#define MMA_WIDE(shape, types)                                           \
  asm("mma.sync.aligned." shape ".row.col." types                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                   \
      : OPERANDS)
#define MMA_HALF(shape, types)                           \
  asm("mma.sync.aligned." shape ".row.col." types        \
      " {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};" \
      : "+r"(d[0]), "+r"(d[1])                           \
      : OPERANDS)
  if constexpr (kFormat == Format::int8) MMA_WIDE("m16n8k32", "s32.s8.s8.s32");
  else if constexpr (kFormat == Format::uint8) MMA_WIDE("m16n8k32", "s32.u8.u8.s32");
  else if constexpr (kFormat == Format::fp8 && kHalf) MMA_HALF("m16n8k32", "f16.e4m3.e4m3.f16");
  else if constexpr (kFormat == Format::fp8) MMA_WIDE("m16n8k32", "f32.e4m3.e4m3.f32");
  else if constexpr (kHalf) MMA_HALF("m16n8k16", "f16.f16.f16.f16");
  else MMA_WIDE("m16n8k16", "f32.f16.f16.f32");
}

// d += a * b in float32, for operands of either 16-bit type.
template <class T>
DEVICE void mma_16_bit(float* d, const u32* a, const u32* b) {
#define MMA_FLOAT(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])                       \
      : OPERANDS, "f"(d[0]), "f"(d[1]), "f"(d[2]), "f"(d[3]))
  if constexpr (kSame<T, bfloat16>) MMA_FLOAT("bf16");
  else MMA_FLOAT("f16");
}

// A first operand of several such products. Turing has work to do on it, once for all of them.
template <class T>
struct Operand16 {
  const u32* a;

  DEVICE void multiply(float* d, const u32* b) const { mma_16_bit<T>(d, a, b); }
};

#undef MMA_FLOAT
#undef MMA_HALF
#undef MMA_WIDE
#undef OPERANDS
#endif

}  // namespace ptx
