// Scalar types. NVRTC compiles these sources with no header from outside this folder.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct float16 {
  u16 bits;
};
struct bfloat16 {
  u16 bits;
};
using float32 = float;

enum class Format { int8, uint8, fp8, fp16 };
enum class Accumulation { fp32, fp16_fp32, fp16 };

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kValue>
struct Flag {
  static constexpr bool value = kValue;
};

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(n) PRAGMA(unroll n)
#define ROLLED UNROLL_BY(1)

constexpr u32 kWholeWarp = 0xffffffffu;
constexpr float kFloatMax = 3.402823466e38f;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE u32 lowest_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }  // up to 32
DEVICE int lane_index() { return threadIdx.x % 32; }
