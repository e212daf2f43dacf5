// Quantizes V and stores it as the second operand of P times V.
//
// Transposed, since 8-bit products need the keys contiguous. Padded to whole tiles and to kDim.
// Permuted twice, so that the attention kernel moves nothing between threads:
//  - 8-bit keys within each 16, so that a thread's scores pack straight into its share of P:
//    place 4t + i holds key 2t + i % 2 + 8 * (i / 2);
//  - channels within each 32, so that a thread's outputs are eight neighbouring channels:
//    row 8j + 2t + e holds channel 8t + 2j + e.
#pragma once
#include "fused/group.cuh"
#include "fused/overlap.cuh"
#include "rows.cuh"

// A warp takes 32 keys by 32 channels, and a thread four keys by eight channels.
DEVICE void transpose_pad_permute(const Params& p, const Run& run) {
  constexpr int kParts = kDim / 32;
  __shared__ Sizes<kParts> centred_sizes, uncentred_sizes;
  const u32 thread = ptx::opaque(threadIdx.x) % kGroupThreads, warp = thread / 32;
  const u32 part = warp % kParts, octet = thread % 4;
  const u32 quad = warp / kParts * 8 + thread % 32 / 4, channel = 32 * part + 8 * octet;
  auto key = [&](int i) { return quad / 4 * 16 + quad % 4 * 2 + i % 2 + i / 2 * 8; };
  const u32 scaled_key = warp / kParts * 32 + lane_index();

  Tokens<VType, 4> tokens(p, run, p.v, p.v_strides, p.pooled_v, channel);
  Octet<VType> raw[4];
  auto load = [&](u32 first_key) {
    UNROLL
    for (int i = 0; i < 4; ++i) raw[i] = tokens.read(i, first_key + key(i)).load();
  };
  load(run.begin);
  wait_for_statistics(p);
  __shared__ alignas(16) float factors[kDim], offsets[kDim];
  if (const int c = threadIdx.x; c < kDim) {
    const Channels& channels = p.channels(run.b, run.kv_head);
    factors[c] = channels.v_factor[c], offsets[c] = channels.v_offset[c];
  }
  __syncthreads();

  ROLLED
  for (u32 first_key = run.begin; first_key < run.end; first_key += kGroupKeys) {
    float x[4][8], factor[8], offset[8];
    load_floats(factor, factors + channel);
    load_floats(offset, offsets + channel);
    UNROLL
    for (int i = 0; i < 32; ++i)
      x[i % 4][i / 4] = raw[i % 4][i / 4] * factor[i / 4] + offset[i / 4];
    if (first_key + kGroupKeys < run.end) load(first_key + kGroupKeys);
    float centred[4] = {}, uncentred[4] = {};
    UNROLL
    for (int i = 0; i < 32; ++i) {
      const float value = x[i % 4][i / 4];
      centred[i % 4] = ptx::max_nan(centred[i % 4], fabsf(value));
      uncentred[i % 4] = fmaxf(uncentred[i % 4], fabsf(value - offset[i / 4]));
    }
    centred_sizes.part(first_key, key(octet), part) = scatter_across_lanes<MaxNan>(centred);
    uncentred_sizes.part(first_key, key(octet), part) = scatter_across_lanes<Max>(uncentred);
    __syncthreads();

    // A key that centring would enlarge, as it would an attention sink, stays uncentred.
    u32 flags = 0, own_sign = 0;
    auto size_of = [&](int i) {
      const float centred = __uint_as_float(centred_sizes.whole(first_key, i));
      const float uncentred = __uint_as_float(uncentred_sizes.whole(first_key, i));
      const bool stays = centred > kUncentredGrowth * uncentred;
      const float size = stays ? uncentred : centred;
      if (stays) flags |= GroupScales::kUncentred;
      if (!(size > 0 && size < 0x1p56f)) flags |= GroupScales::kByKey;
      if (stays && i == scaled_key) own_sign = TileScales::kSign;
      return KeySize{__float_as_uint(size), stays || !run.is_unmasked(first_key + i)};
    };
    const KeyScale scale(size_of, scaled_key, kVLimit, kVScaleFloor);
    const bfloat16 stored = {
        u16((scale.size == 0 ? TileScales::kOfZeros : scale.stored_inverse().bits) | own_sign)};
    const float own_inverse = ptx::to_float(stored);
    flags = ptx::warp_or(flags);
    if (flags & GroupScales::kUncentred) {
      load_floats(offset, offsets + channel);
      UNROLL
      for (int i = 0; i < 4; ++i) {
        if (!__shfl_sync(kWholeWarp, own_sign, key(i))) continue;
        UNROLL
        for (int c = 0; c < 8; ++c) x[i][c] -= offset[c];
      }
    }
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const float inverse = fabsf(__shfl_sync(kWholeWarp, own_inverse, key(i)));
      UNROLL
      for (int c = 0; c < 8; ++c) {
        x[i][c] = x[i][c] * inverse + kVOffset;
        if (!kIntegerPv) x[i][c] = fmaxf(x[i][c], -kVLimit);  // NaN would spoil rows that mask it
      }
    }

    const int tile = run.first_tile + first_key / kCtaK, place = first_key % kCtaK;
    VTile& image = p.tile(tile).v;
    UNROLL
    for (int c = 0; c < 8; ++c) {
      const int row = 2 * octet + c % 2, further = 32 * part + c / 2 * 8;
      if constexpr (kPvBytes == 1) {
        constexpr Format kFormat = kPvBytes == 1 ? kPvFormat : Format::uint8;
        image.at<u32>(row, place + 4 * quad, further) =
            ptx::pack4<kFormat>(x[0][c], x[1][c], x[2][c], x[3][c]);
      } else {
        image.at<u32>(row, 2 * (place + key(0)), further) = ptx::pack_halves(x[0][c], x[1][c]);
        image.at<u32>(row, 2 * (place + key(2)), further) = ptx::pack_halves(x[2][c], x[3][c]);
      }
    }
    if (part) continue;
    TileScales::Group& group = p.scales(tile).groups[place / kGroupKeys];
    const bool pooled = run.is_pooled(first_key);
    const float bias = pooled ? p.pooled_bias[run.pool(p, first_key + scaled_key)] * kLog2E : 0;
    const float v_log2 = TileScales::bounded_log2(own_inverse) + fmaxf(bias, 0);
    group.v_inverse.set(scaled_key, stored);
    group.v_log2.set_log2(scaled_key, v_log2);
    if (threadIdx.x == 0) {
      group.shared.v_log2 = -ptx::log2(fabsf(own_inverse)), group.shared.v_inverse = own_inverse;
      group.shared.parts().v_flags = flags | (pooled || !scale.even) * GroupScales::kByValue;
    }
  }
}
