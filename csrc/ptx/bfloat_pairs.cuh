// Arithmetic on two bfloat16 numbers in one word. It rounds to nearest, and keeps denormals.
#pragma once
#include "ptx/convert.cuh"

namespace ptx::pairs {

DEVICE float half(u32 pair, int which) { return unpack<bfloat16>(pair, which); }
DEVICE u32 twice(u32 pair, int which) { return __byte_perm(pair, 0, which ? 0x3232 : 0x1010); }

#if TURING
// Ties go away from zero, which takes fewer instructions.
DEVICE u32 pack(float a, float b) {
  auto rounded = [](float x) { return x == x ? __float_as_uint(x) + 0x8000 : 0x7fff0000; };
  return __byte_perm(rounded(a), rounded(b), 0x7632);
}

DEVICE u32 fma(u32 a, u32 b, u32 c) {
  auto one = [&](int i) { return fmaf(half(a, i), half(b, i), half(c, i)); };
  return pack(one(0), one(1));
}

DEVICE u32 larger_magnitude(u32 a, u32 b) {
  return max(a & 0x7fff, b & 0x7fff) | max(a & 0x7fff0000, b & 0x7fff0000);
}
#else
// Unlike pack2, this does not saturate.
DEVICE u32 pack(float a, float b) {
  u32 y;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(b), "f"(a));
  return y;
}

DEVICE u32 fma(u32 a, u32 b, u32 c) {
  u32 y;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(y) : "r"(a), "r"(b), "r"(c));
  return y;
}

// NaN counts as the largest. The result's signs mean nothing. Never pass a constant zero:
// ptxas 13.0 then forgets the magnitude, and clamps a negative product to zero.
DEVICE u32 larger_magnitude(u32 a, u32 b) {
  u32 y;
#if __CUDA_ARCH__ >= 860
  asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
#else
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(y) : "r"(a & 0x7fff7fff), "r"(b & 0x7fff7fff));
#endif
  return y;
}
#endif

DEVICE u32 add(u32 a, u32 b) { return fma(a, 0x3f803f80, b); }
DEVICE u32 multiply(u32 a, u32 b) { return fma(a, b, 0x80008000); }

// Four numbers within the format's range, rounded to bytes. The bits of bfloat16 count the
// multiples of 2^-133 up to 256 of them, so one multiply-add rounds a pair, plus 128 if it is
// signed.
template <Format kFormat>
DEVICE u32 to_bytes(u32 low, u32 high) {
  constexpr u32 kOffset = kFormat == Format::int8 ? 128 : 0;
  auto rounded = [](u32 x) { return fma(x, 0x00010001, kOffset * 0x00010001); };
  return __byte_perm(rounded(low), rounded(high), 0x6420) ^ kOffset * 0x01010101;
}

}  // namespace ptx::pairs
