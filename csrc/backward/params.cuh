// The one argument of the backward kernels, and what their pre-pass leaves for the three passes.
// sageattn256/backends/reference/backward.py states the algorithm.
#pragma once
#include "params.cuh"
#include "ptx/bfloat_pairs.cuh"

static_assert(kCtaQ == kCtaK, "tiles are square, so that queries and keys can change places");
static_assert(kSame<QType, KType> && kSame<QType, VType>, "dO and V take the places of Q and K");
static_assert(kQkFormat == Format::int8 && kIntegerPv, "all five products are INT8");
constexpr int kTileTokens = kCtaK;
// sageattn256/core/recipe.py explains these.
constexpr float kLargestDqError = LARGEST_DQ_ERROR, kLargestLse = LARGEST_LSE;
constexpr float kSmallestGradientScale = SMALLEST_GRADIENT_SCALE;

// A pass keeps a block of rows and their gradient, and tiles of columns stream by.
//
//   pass  rows      columns  multiplies
//   dq    queries   keys     dS by K
//   dk    keys      queries  dS transposed by Q
//   dv    keys      queries  P transposed by dO
enum class Pass { dq, dk, dv };
// Whether dk takes P from dv. If not, dv's P comes out of exp2 with dO's scales already in it.
constexpr bool kHandsOverP = HANDS_OVER_P;

struct Affine {
  float scale, offset;

  DEVICE float operator()(float x) const { return x * scale + offset; }
};

// A bfloat16 for each token of a tile.
struct PerToken : PerKey<kTileTokens> {
  static DEVICE float rounded(float x) { return ptx::pairs::half(ptx::pairs::pack(x, 0), 0); }
  DEVICE void set(u32 token, float x) { of_key(token) = ptx::pairs::pack(x, 0); }
  // The numbers of a thread's rows `row` and `row` + 8, as a pair.
  DEVICE u32 of_rows(u32 row) const {
    const uint2 four = reinterpret_cast<const uint2&>(fours[row / 16 * 4 + row % 8 / 2]);
    return __byte_perm(four.x, four.y, row % 2 ? 0x7632 : 0x5410);
  }
};

// What turns the integer products of a tile of queries or of keys into numbers.
struct alignas(16) TileTerms {
  // From a biased score to log2 P: the key's map, then the query's. Masked keys, fully masked rows
  // and tokens beyond the end have an offset of -inf.
  Affine log_p[kTileTokens];
  PerToken dp_scale;  // of dO or V
  union {
    PerToken dp_offset;  // of queries: -delta
    PerToken k_scale;    // of keys
  };
};

// One tile of queries or of keys. Each Tile has its tokens as rows in `k`, and transposed in `v`.
struct Side {
  Tile& scores;  // Q or K
  Tile& dp;      // dO or V
  TileTerms& terms;
};

// What the 8-bit kernels tell judge_heads about a query, and then what the fallback keeps of it.
union alignas(16) QueryRecord {
  // All are zero for a fully masked row.
  struct ForJudge {
    float q_scale;      // infinite if the row's LSE cannot give its P, so that the head is coarse
    float d_out_scale;  // zero if all of dO is
    // Of the row's sum of dS over dLSE, which it should equal. It leaves out what rounding delta
    // adds, which is harmless in a flat row, and small beside the rest in a peaked one.
    float excess;
    float dq_size;  // the largest magnitude in the row of dQ, while that is still rotated
  } for_judge;
  struct alignas(16) ForFallback {
    float max, inverse_sum, delta;
  } for_fallback;
};
static_assert(sizeof(QueryRecord) == QUERY_RECORD_BYTES, "backward_variants.py has another size");

// backends/cuda/structs.py reads this declaration.
struct GradientArguments {
  QType* dq;
  QType* dk;
  QType* dv;

  Strides dq_strides, dk_strides, dv_strides;
  Region<Tile> q_region, d_out_region;
  // A query's terms carry the scale of the operand that the weights then multiply. So the dv pass
  // has its own, and the dq pass rewrites those in query_term_region for the dk pass.
  Region<TileTerms> key_term_region, query_term_region, dv_term_region;
  Region<QueryRecord> record_region;
  Region<int> fallback_region;
  int forced_fallback;  // for all heads, 0 or 1; negative to leave it to judge_heads
};

struct BackwardParams {
  // What the forward kernels' code is given. `ov` has dO as q, V as k, O as out, and dLSE or null
  // as lse. The two share the regions of the mask.
  Params ov, qk;
  GradientArguments gradients;

  // Where a head's tiles of queries start. They are laid out as in Params::first_tile.
  DEVICE int first_query_tile(int b, int head, const Sequence& sequence) const {
    if (!qk.query_starts) return (b * qk.heads + head) * qk.query_blocks;
    return head * (qk.packed_queries / kCtaQ + qk.batch) + sequence.query_start / kCtaQ + b;
  }

  // The records of one head's queries, in whole tiles.
  DEVICE QueryRecord* records(int b, int head, const Sequence& sequence) const {
    return qk.at(gradients.record_region) + i64(first_query_tile(b, head, sequence)) * kTileTokens;
  }
  DEVICE int& falls_back(int b, int kv_head) const {
    return qk.at(gradients.fallback_region)[b * qk.kv_heads + kv_head];
  }

  DEVICE Side keys(int stored) const {
    return {qk.tile(stored), ov.tile(stored), qk.at(gradients.key_term_region)[stored]};
  }
  DEVICE Side queries(int stored, Pass pass) const {
    const auto terms = pass == Pass::dv ? gradients.dv_term_region : gradients.query_term_region;
    return {qk.at(gradients.q_region)[stored], qk.at(gradients.d_out_region)[stored],
            qk.at(terms)[stored]};
  }
};
static_assert(sizeof(BackwardParams) == BACKWARD_PARAMS_BYTES, "backward.py has other fields");
