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

DEVICE float clamp_finite(float x) { return -max_nan(-max_nan(x, -kFloatMax), -kFloatMax); }

template <class T>
DEVICE u32 pack2(float a, float b) {
  u32 y;
  if constexpr (kSame<T, bfloat16>)
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(b), "f"(a));
  else asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(b), "f"(a));
  return y;
}

// For values known to be in range.
DEVICE u32 pack_halves(float a, float b) {
  u32 y;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(b), "f"(a));
  return y;
}

// Rounds to nearest and saturates. Each pair of integers becomes one machine instruction.
template <Format kFormat>
DEVICE u32 pack4(float a, float b, float c, float d) {
#define PACK_INTEGERS(type)                             \
  asm("{ .reg .s32 a, b, c, d; .reg .b32 high;\n"       \
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;\n" \
      "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n" \
      "cvt.pack.sat." type ".s32.b32 high, d, c, 0;\n"  \
      "cvt.pack.sat." type ".s32.b32 %0, b, a, high; }" \
      : "=r"(y)                                         \
      : "f"(a), "f"(b), "f"(c), "f"(d))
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
