// Conversions between number formats. The first value lands in the lowest bits.
#pragma once
#include "ptx/math.cuh"

namespace ptx {

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bfloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float to_float(float16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

template <class T>
DEVICE float unpack(u32 pair, int which) {
  if constexpr (kSame<T, bfloat16>) return __uint_as_float(which ? pair & 0xffff0000 : pair << 16);
  else return to_float(T{u16(pair >> 16 * which)});
}

DEVICE float clamp(float x, float limit) { return -max_nan(-max_nan(x, -limit), -limit); }
DEVICE float clamp_finite(float x) { return clamp(x, kFloatMax); }

// Packs two values that are known to be in float16's range.
DEVICE u32 pack_halves(float a, float b) {
  u32 y;
#if TURING
  asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(y)
      : "f"(a), "f"(b));
#else
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(b), "f"(a));
#endif
  return y;
}

// Rounds to nearest and saturates; NaN stays.
template <class T>
DEVICE u32 pack2(float a, float b) {
#if TURING
  if constexpr (kSame<T, bfloat16>) {
    auto rounded = [](float x) {
      const u32 bits = __float_as_uint(clamp(x, 0x1.fep127f));
      return x == x ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fff0000;  // ties go to even
    };
    return __byte_perm(rounded(a), rounded(b), 0x7632);
  } else {
    return pack_halves(clamp(a, 65504), clamp(b, 65504));
  }
#else
  u32 y;
  if constexpr (kSame<T, bfloat16>)
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(b), "f"(a));
  else asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(b), "f"(a));
  return y;
#endif
}

// Rounds to nearest. Where converting would queue behind exp2, MAGIC_ROUNDING multiplies instead:
// the bits of x times 2^-149 are x rounded, or for a negative x some negative integer.
template <Format kFormat>
DEVICE int to_integer(float x) {
#if MAGIC_ROUNDING
  if constexpr (kFormat == Format::uint8) return __float_as_int(__fmul_rn(x, 0x1p-149f));
#endif
  return __float2int_rn(x);
}

// Rounds to nearest and saturates. From sm86 on, a pair of integers is one machine instruction.
template <Format kFormat>
DEVICE u32 pack4(float a, float b, float c, float d) {
#define PACK_INTEGERS(type)                                                                    \
  asm("{ .reg .b32 high;\n"                                                                    \
      "cvt.pack.sat." type ".s32.b32 high, %4, %3, 0;\n"                                       \
      "cvt.pack.sat." type ".s32.b32 %0, %2, %1, high; }"                                      \
      : "=r"(y)                                                                                \
      : "r"(to_integer<kFormat>(a)), "r"(to_integer<kFormat>(b)), "r"(to_integer<kFormat>(c)), \
        "r"(to_integer<kFormat>(d)))
  u32 y;
  if constexpr (kFormat == Format::int8) {
    PACK_INTEGERS("s8");
  } else if constexpr (kFormat == Format::uint8) {
    PACK_INTEGERS("u8");
  } else {
    static_assert(kFormat == Format::fp8, "four values fill a word only in an 8-bit format");
    asm("{ .reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high}; }"
        : "=r"(y)
        : "f"(a), "f"(b), "f"(c), "f"(d));
  }
  return y;
#undef PACK_INTEGERS
}

}  // namespace ptx
