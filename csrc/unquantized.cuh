// Products of the caller's own tokens, for inputs that 8 bits cannot resolve.
//
// Operands come straight from global memory, so these need no shared memory. Lane 4g + t holds
// channels 8t to 8t + 7 of 32: of tokens g and g + 8 among 16, and of token g among 8.
#pragma once
#include "fragment.cuh"
#include "ptx/mma.cuh"
#include "rows.cuh"

// Other pairs of types are multiplied in float32, on the CUDA cores.
template <class A, class B>
constexpr bool kOnTensorCores =
    kSame<A, B> && (kSame<A, float16> || (kSame<A, bfloat16> && !TURING));

// A thread's channels of N tokens that lie eight apart. Those after `last` repeat it.
template <class T, int N>
struct EighthTokens {
  Row<T> token_0;
  const T* starts[N];

  // The addresses are opaque, or each load would work its own out again, and wait for the one
  // before.
  DEVICE EighthTokens(const Row<T>& token_0, i64 stride, int first, int last) : token_0(token_0) {
    UNROLL
    for (int i = 0; i < N; ++i)
      starts[i] = ptx::opaque(token_0.start + min(first + 8 * i, last) * stride);
  }

  // Loads kParts times 32 channels from `channel` on.
  template <int kParts>
  DEVICE void load(Octet<T> (&to)[kParts][N], int channel) const {
    UNROLL
    for (int i = 0; i < N; ++i) {
      Row<T> token = token_0;
      token.start = starts[i];
      UNROLL
      for (int part = 0; part < kParts; ++part)
        to[part][i] = token.template load<false>(channel + 32 * part);
    }
  }
};

// This thread's channels of another of the eight tokens.
template <class T>
DEVICE Octet<T> of_token(Octet<T> own, int token) {
  UNROLL
  for (u32& word : own.words)
    word = __shfl_sync(kWholeWarp, word, 4 * token + ptx::fresh_lane_index() % 4);
  return own;
}

// Adds 32 channels' part of the dot products of 16 tokens with 8 others to a fragment.
template <class A, class B>
DEVICE void add_dot_products(float* sums, const Octet<A> (&rows)[2], const Octet<B>& column) {
  if constexpr (kOnTensorCores<A, B>) {
    UNROLL
    for (int w = 0; w < 4; w += 2) {
      const u32 a[4] = {rows[0].words[w], rows[1].words[w], rows[0].words[w + 1],
                        rows[1].words[w + 1]};
      ptx::mma_16_bit<A>(sums, a, column.words + w);
    }
  } else {
    ROLLED
    for (int token = 0; token < 8; ++token) {
      const Octet<B> other = of_token(column, token);
      UNROLL
      for (int r = 0; r < 2; ++r) {
        float sum = 0;
        UNROLL
        for (int i = 0; i < 8; ++i) sum = fmaf(rows[r][i], other[i], sum);
        sum = across_lanes<Sum, 4>(sum);
        UNROLL
        for (int e = 0; e < 2; ++e)
          sums[2 * r + e] += token == ptx::fresh_lane_index() % 4 * 2 + e ? sum : 0;
      }
    }
  }
}

// Puts some finite number in place of infinity and NaN, so that a weight of zero hides them.
template <class T>
DEVICE Octet<T> made_finite(Octet<T> x) {
  constexpr u32 kExponents = kSame<T, float32>    ? 0x7f800000
                             : kSame<T, bfloat16> ? 0x7f807f80
                                                  : 0x7c007c00;
  constexpr u32 kLowest = kExponents & ~(kExponents << 1),
                kHighest = kExponents & ~(kExponents >> 1);
  UNROLL
  for (u32& word : x.words) word ^= ((word & kExponents) + kLowest) >> 1 & kHighest;
  return x;
}

// A fragment of weights of 16 rows on 8 tokens, each at most one in magnitude. For the tensor cores
// a weight is the sum of two 16-bit numbers, which fill the two halves of a product's depth.
template <class T>
struct TokenWeights {
  u32 words[4];

  TokenWeights() = default;
  DEVICE TokenWeights(const float* weights, const float (&factors)[2]) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float a = weights[2 * r] * factors[r], b = weights[2 * r + 1] * factors[r];
      if constexpr (kOnTensorCores<T, T>) {
        const u32 high = words[r] = ptx::pack2<T>(a, b);
        words[2 + r] = ptx::pack2<T>(a - ptx::unpack<T>(high, 0), b - ptx::unpack<T>(high, 1));
      } else {
        words[2 * r] = __float_as_uint(a), words[2 * r + 1] = __float_as_uint(b);
      }
    }
  }

  // Adds the weighted tokens to `sums`, which has a thread's channel c of row r at octet_index(r,
  // c).
  DEVICE void add_tokens(float (&sums)[16], const Octet<T>& own) const {
    if constexpr (kOnTensorCores<T, T>) {
      UNROLL
      for (int w = 0; w < 4; ++w) {
        const u32 transposed = ptx::transpose_matrix(own.words[w]),
                  twice[2] = {transposed, transposed};
        ptx::mma_16_bit<T>(sums + 4 * w, words, twice);
      }
    } else {
      ROLLED
      for (int token = 0; token < 8; ++token) {
        const Octet<T> other = of_token(own, token);
        UNROLL
        for (int r = 0; r < 2; ++r) {
          const u32 either = token % 2 ? words[2 * r + 1] : words[2 * r];
          const float weight = __uint_as_float(__shfl_sync(kWholeWarp, either, token / 2, 4));
          UNROLL
          for (int c = 0; c < 8; ++c) sums[octet_index(r, c)] += weight * other[c];
        }
      }
    }
  }
};
