// Logits that are too coarse in 8 bits are taken from the caller's Q and K instead.
//
// A key is coarse for a warp if its scale times the largest of the warp's 16 queries exceeds
// kCoarseScale. Only the columns of such keys are replaced, so a masked key changes no other.
#pragma once
#include "qattn/mask.cuh"
#include "unquantized.cuh"

struct CoarseKeys {
  const TileScales& scales;
  const u32 lane = ptx::fresh_lane_index();
  float largest_q_scale;

  DEVICE CoarseKeys(const TileScales& scales, const float (&q_scale)[2]) : scales(scales) {
    const float own = fmaxf(fmaxf(q_scale[0], q_scale[1]), 0);
    largest_q_scale = __uint_as_float(ptx::warp_max(__float_as_uint(own)));
  }

  // A scale that is NaN, or the negative one of a masked key, makes nothing coarse.
  DEVICE bool is_coarse(float k_scale) const { return k_scale * largest_q_scale > kCoarseScale; }

  DEVICE bool any() const {
    bool found = false;
    UNROLL
    for (int first = 0; first < kCtaK; first += 32) {
      const auto* in_any_order =
          reinterpret_cast<const bfloat16*>(&scales.groups[first / kGroupKeys].k);
      found |= is_coarse(ptx::to_float(in_any_order[first % kGroupKeys + lane]));
    }
    return __any_sync(kWholeWarp, found);
  }

  // All of a tile's logits. `scale_scores` writes the 8-bit ones to an array.
  //
  // The main loop has no registers to spare for Q and K. So the logits are made in local memory,
  // which also lets the loops stay rolled, and a part of the output accumulator `o` waits there.
  template <class ScaleScores, class Word, int N>
  DEVICE void fill(float (&logits)[kScores], ScaleScores scale_scores, const TileMask& tile,
                   Word (&o)[N]) const {
    constexpr int kParked = N < 48 ? N : 48;
    // A struct, since the compiler merges a bare array with others, and moves those to memory too.
    struct {
      float logits[kScores];
      volatile Word o[kParked];
    } local;
    UNROLL
    for (int i = 0; i < kParked; ++i) local.o[i] = o[i];
    scale_scores(local.logits);

    u32 columns = 0;  // a bit for each of this thread's columns that is coarse
    UNROLL
    for (int i = 0; i < kScores; ++i)
      if (row_of(i) == 0) columns |= is_coarse(scales.k(i)) << i / 4 * 2 + i % 2;
    ROLLED
    for (int first = 0; first < kDim; first += 32 * kParts)
      add_channels(local.logits, columns, tile, first);

    UNROLL
    for (int i = 0; i < kScores; ++i) logits[i] = local.logits[i];
    UNROLL
    for (int i = 0; i < kParked; ++i) o[i] = local.o[i];
  }

 private:
  // Registers limit the blocks of 8 keys, and the parts of 32 channels, that are loaded at once.
  static constexpr bool kLean = kAligned && kOnTensorCores<QType, KType>;
  static constexpr int kBlocks = kLean && kCtaK == 128 ? 2 : 1;
  static constexpr int kParts = !kLean ? 1 : kDim == 64 || kCtaK == 32 ? 2 : 4;

  // A thread's channels of a key, from `first` on. Keys beyond the end repeat the last one.
  static DEVICE Row<KType> key_row(const Params& p, const Rows& rows, int key, int first) {
    const int keys = rows.sequence.keys, first_pooled = ceil_div(keys, kCtaK) * kCtaK;
    if (kPooled) key = rows.list(p)[u32(key) / kCtaK].stored_key(u32(key) % kCtaK);
    if (kPooled && key >= first_pooled) {
      const i64 pool = p.pool(rows.b, rows.kv_head, key - first_pooled);
      return {p.pooled_k + pool * p.head_dim, 1, first, p.head_dim};
    }
    const int token = rows.sequence.key_start + p.token(rows.b, rows.kv_head, min(key, keys - 1));
    return {p.k + p.k_strides.of(rows.b, rows.kv_head, token), p.k_strides.channel, first,
            p.head_dim};
  }

  // Adds kParts parts of the channels to the coarse keys' logits, which the first part replaces.
  DEVICE void add_channels(float* logits, u32 columns, const TileMask& tile, int first) const {
    const Params& p = tile.p;
    const Rows& rows = tile.rows;
    const int channel = first + lane % 4 * 8;
    Octet<QType> q[kParts][2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = min(tile.first_row + int(lane / 4) + 8 * r, rows.count() - 1);
      const Row<QType> query(ptx::opaque(rows.query(p, row)), p.q_strides.channel, channel,
                             p.head_dim);
      UNROLL
      for (int part = 0; part < kParts; ++part) q[part][r] = query.load<false>(32 * part);
    }

    // K's mean comes off these logits as off the others.
    float of_mean[2] = {};
    UNROLL
    for (int part = 0; part < kParts; ++part) {
      float mean[8];
      load_floats(mean, rows.channels(p).k_mean + channel + 32 * part);
      UNROLL
      for (int i = 0; i < 16; ++i) of_mean[i / 8] += q[part][i / 8][i % 8] * mean[i % 8];
      ptx::pin(of_mean[0]), ptx::pin(of_mean[1]), ptx::schedule_fence();
    }
    UNROLL
    for (float& sum : of_mean) sum = across_lanes<Sum, 4>(sum);

    ROLLED
    for (int column = 0; column < kCtaK; column += 8 * kBlocks) {
      const u32 coarse = columns >> column / 4;
      if (!__any_sync(kWholeWarp, coarse & lowest_bits(2 * kBlocks))) continue;
      Octet<KType> k[kBlocks][kParts];
      float found[4 * kBlocks];
      UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        Row<KType> key =
            key_row(p, rows, tile.place.first_key + column + 8 * block + lane / 4, channel);
        key.start = ptx::opaque(key.start);  // or each load would work it out again
        UNROLL
        for (int part = 0; part < kParts; ++part) k[block][part] = key.load<false>(32 * part);
      }
      UNROLL
      for (int i = 0; i < 4 * kBlocks; ++i) found[i] = logits[column / 2 + i];
      ptx::schedule_fence();

      float sums[4 * kBlocks] = {};
      UNROLL
      for (int i = 0; i < kParts * kBlocks; ++i)
        add_dot_products(sums + i % kBlocks * 4, q[i / kBlocks], k[i % kBlocks][i / kBlocks]);
      UNROLL
      for (int i = 0; i < 4 * kBlocks; ++i) {
        const float term = (sums[i] - of_mean[row_of(i)]) * (p.scale * kLog2E);
        // A query that is not finite keeps its NaN.
        const bool replaced = (coarse >> i / 4 * 2 + i % 2 & 1) & (found[i] == found[i]);
        logits[column / 2 + i] = replaced ? term + (first ? found[i] : 0) : found[i];
      }
    }
  }
};
