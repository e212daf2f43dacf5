// A warpgroup's asynchronous matrix product: 64 rows, 32 bytes deep. Registers are untyped words.
#pragma once
#include "types.cuh"

namespace ptx {

// Where a swizzled matrix with rows of kWidth bytes lies in shared memory.
template <int kWidth>
struct Descriptor {
  u32 low;

  DEVICE explicit Descriptor(u32 address) : low(address >> 4) {}
  DEVICE u64 plus(u32 bytes) const {
    constexpr u32 swizzle = kWidth == 128 ? 1 : kWidth == 64 ? 2 : 3;
    constexpr u32 high = swizzle << 30 | 8 * kWidth >> 4;  // the stride between groups of 8 rows
    return u64(high) << 32 | (low + (bytes >> 4));
  }
};

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving accesses to these registers across this point.
template <int N>
DEVICE void pin(u32 (&words)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

template <int kPending, int N>
DEVICE void wgmma_wait(u32 (&result)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(result);
}

#define WORDS_4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define WORDS_16(i) WORDS_4(i), WORDS_4(i + 4), WORDS_4(i + 8), WORDS_4(i + 12)
#define WORDS_32(i) WORDS_16(i), WORDS_16(i + 16)
#define WORDS_64(i) WORDS_32(i), WORDS_32(i + 32)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 \
  NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                              \
  NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
           ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(kind, words, operands, ...)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned." kind " {" NAMES_##words "}, " operands ";" \
               : WORDS_##words(0)                                                         \
               : __VA_ARGS__)

// d = a * b, or d += a * b, with both in shared memory. N words a thread are 2 N columns.
template <Format kFormat, bool kAdd, int N>
DEVICE void wgmma_shared(u32 (&d)[N], u64 a, u64 b) {
#define INPUTS "l"(a), "l"(b), "n"(int(kAdd))
  static_assert(N == 32 || N == 64, "64 or 128 columns");
  constexpr bool integer = kFormat == Format::int8;
  if constexpr (N == 64 && integer) WGMMA("m64n128k32.s32.s8.s8", 64, "%64, %65, %66", INPUTS);
  else if constexpr (N == 64) WGMMA("m64n128k32.f32.e4m3.e4m3", 64, "%64, %65, %66, 1, 1", INPUTS);
  else if constexpr (integer) WGMMA("m64n64k32.s32.s8.s8", 32, "%32, %33, %34", INPUTS);
  else WGMMA("m64n64k32.f32.e4m3.e4m3", 32, "%32, %33, %34, 1, 1", INPUTS);
#undef INPUTS
}

// Fills d with the float 16 * x * x, given 128 bytes of the float16 x in shared memory. Strides of
// zero repeat them over both operands.
template <int N>
DEVICE void wgmma_fill(u32 (&d)[N], u32 address) {
  const u64 x = address >> 4;
  if constexpr (N == 64) WGMMA("m64n128k16.f32.f16.f16", 64, "%64, %64, 0, 1, 1, 0, 0", "l"(x));
  else WGMMA("m64n64k16.f32.f16.f16", 32, "%32, %32, 0, 1, 1, 0, 0", "l"(x));
}

// wgmma_shared with a in four registers, for 64 columns: 32 words, or 16 of float16 pairs.
template <Format kFormat, bool kAdd, int N>
DEVICE void wgmma_registers(u32 (&d)[N], const u32* a, u64 b) {
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAdd))
#define WIDE "{%32, %33, %34, %35}, %36, %37"
#define HALF "{%16, %17, %18, %19}, %20, %21"
  static_assert(N == 16 || N == 32, "64 columns");
  constexpr bool fp8 = kFormat == Format::fp8;
  if constexpr (kFormat == Format::uint8) WGMMA("m64n64k32.s32.u8.u8", 32, WIDE, INPUTS);
  else if constexpr (kFormat == Format::int8) WGMMA("m64n64k32.s32.s8.s8", 32, WIDE, INPUTS);
  else if constexpr (fp8 && N == 32) WGMMA("m64n64k32.f32.e4m3.e4m3", 32, WIDE ", 1, 1", INPUTS);
  else if constexpr (fp8) WGMMA("m64n64k32.f16.e4m3.e4m3", 16, HALF ", 1, 1", INPUTS);
  else if constexpr (N == 32) WGMMA("m64n64k16.f32.f16.f16", 32, WIDE ", 1, 1, 0", INPUTS);
  else WGMMA("m64n64k16.f16.f16.f16", 16, HALF ", 1, 1, 0", INPUTS);
#undef HALF
#undef WIDE
#undef INPUTS
}

}  // namespace ptx
