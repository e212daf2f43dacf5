// The products of ptx/mma.cuh, made of Turing's smaller ones. The fragments' layout is the same.
#pragma once
#include "ptx/convert.cuh"

namespace ptx {

template <Format kFormat, bool kHalf>
DEVICE void mma(u32* d, const u32* a, const u32* b) {
  static_assert(kFormat != Format::fp8, "Turing has no FP8");
#define MMA_8_ROWS(types, r)                                                       \
  asm("mma.sync.aligned.m8n8k16.row.col." types " {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(d[2 * r]), "+r"(d[2 * r + 1])                                         \
      : "r"(a[2 * k + r]), "r"(b[k]))
  UNROLL
  for (int k = 0; k < 2; ++k) {
    if constexpr (kFormat == Format::int8) {
      MMA_8_ROWS("s32.s8.s8.s32", 0);
      MMA_8_ROWS("s32.s8.s8.s32", 1);
    } else if constexpr (kFormat == Format::uint8) {
      MMA_8_ROWS("s32.u8.u8.s32", 0);
      MMA_8_ROWS("s32.u8.u8.s32", 1);
    } else if constexpr (kHalf) {
      asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
          : "+r"(d[0]), "+r"(d[1])
          : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
    } else {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
          " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
          : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
    }
  }
#undef MMA_8_ROWS
}

// Turing multiplies no bfloat16. A power of two moves each row to the top of float16's range, which
// then holds exactly all that is within 2^31 of the row's largest. `b` must fit float16 as it is.
template <class T>
struct Operand16 {
  static constexpr bool kScaled = kSame<T, bfloat16>;
  u32 a[4];
  float unscale[2];

  DEVICE Operand16(const u32* words) : a{words[0], words[1], words[2], words[3]} {
    UNROLL
    for (int r = 0; kScaled && r < 2; ++r) {
      float size = 0x1p-112f;  // any less, and the scale would overflow
      UNROLL
      for (int i = 0; i < 4; ++i) size = fmaxf(size, fabsf(unpack<T>(a[r + i / 2 * 2], i % 2)));
      const int shift = (__float_as_int(across_lanes<Max, 4>(size)) >> 23) - (127 + 14);
      unscale[r] = __int_as_float((127 + shift) << 23);
      UNROLL
      for (int i = r; i < 4; i += 2) a[i] = halves(a[i], __int_as_float((127 - shift) << 23));
    }
  }

  DEVICE void multiply(float* d, const u32* b) const {
    const u32 b16[2] = {kScaled ? halves(b[0], 1) : b[0], kScaled ? halves(b[1], 1) : b[1]};
    u32 product[4] = {};
    mma<Format::fp16, false>(product, a, b16);
    UNROLL
    for (int i = 0; i < 4; ++i)
      d[i] += __uint_as_float(product[i]) * (kScaled ? unscale[i / 2] : 1);
  }

  static DEVICE u32 halves(u32 pair, float scale) {
    return pack_halves(unpack<T>(pair, 0) * scale, unpack<T>(pair, 1) * scale);
  }
};

template <class T>
DEVICE void mma_16_bit(float* d, const u32* a, const u32* b) {
  Operand16<T>(a).multiply(d, b);
}

}  // namespace ptx
