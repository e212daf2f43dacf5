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
#include "ptx/sync.cuh"
#include "rows.cuh"

// A warp takes 32 keys by 32 channels, and a thread four keys by eight channels.
DEVICE void transpose_pad_permute(const Params& p, const Group& group) {
  constexpr int kParts = kDim / 32;
  __shared__ float sizes[kParts][kGroupKeys];
  const int warp = threadIdx.x / 32, part = warp % kParts, octet = lane_index() % 4;
  const int quad = warp / kParts * 8 + lane_index() / 4, channel = 32 * part + 8 * octet;
  auto key = [&](int i) { return quad / 4 * 16 + quad % 4 * 2 + i % 2 + i / 2 * 8; };

  Octet<VType> raw[4];
  UNROLL
  for (int i = 0; i < 4; ++i)
    raw[i] = Row<VType>(p.v + p.v_strides.of(group.b, group.kv_head, group.token(key(i))),
                        p.v_strides.channel, channel, p.head_dim)
                 .load();

  ptx::wait_for_previous_kernel();
  const bool all_live = group.all_live(p);
  const Channels& channels = p.channels(group.b, group.kv_head);
  float x[4][8], factor[8], offset[8];
  load_floats(factor, channels.v_factor + channel);
  load_floats(offset, channels.v_offset + channel);
  UNROLL
  for (int i = 0; i < 4; ++i) {
    float size = 0;
    UNROLL
    for (int c = 0; c < 8; ++c) {
      x[i][c] = raw[i][c] * factor[c] + offset[c];
      size = ptx::max_nan(size, fabsf(x[i][c]));
    }
    size = across_lanes<MaxNan, 4>(size);
    if (octet == i) sizes[part][key(i)] = size;
  }
  __syncthreads();

  const GroupScaler<kParts> scaler(sizes, all_live, kVLimit, kVScaleFloor);
  const int tile = group.tile(p), place = group.place_in_tile();
  TileScales& scales = p.scales(tile);
  UNROLL
  for (int i = 0; i < 4; ++i) {
    // A scale of zero takes a token of zeros out of P, so that it adds not even a rounding error.
    const bfloat16 scale = scaler.scale(key(i), true);
    const float inverse = ptx::reciprocal(ptx::to_float(scale));
    UNROLL
    for (int c = 0; c < 8; ++c) {
      x[i][c] = x[i][c] * inverse + kVOffset;
      if (!kIntegerPv) x[i][c] = fmaxf(x[i][c], -kVLimit);  // NaN would spoil rows that mask it
    }
    if (part == 0 && octet == i) scales.key[place + key(i)].v = scale;
    if (i == 0 && threadIdx.x == 0) {
      GroupScales& shared_scales = scales.group[place / kGroupKeys];
      shared_scales.v_log2 = ptx::log2(ptx::to_float(scale));
      shared_scales.v_inverse = inverse, shared_scales.v_uneven = !scaler.even;
    }
  }

  VImage& image = p.tile(tile).v;
  UNROLL
  for (int c = 0; c < 8; ++c) {
    const int row = 32 * part + c / 2 * 8 + 2 * octet + c % 2;
    if constexpr (kPvBytes == 1) {
      constexpr Format kFormat = kPvBytes == 1 ? kPvFormat : Format::uint8;
      image.at<u32>(row, place + 4 * quad) =
          ptx::pack4<kFormat>(x[0][c], x[1][c], x[2][c], x[3][c]);
    } else {
      image.at<u32>(row, 2 * (place + key(0))) = ptx::pack_halves(x[0][c], x[1][c]);
      image.at<u32>(row, 2 * (place + key(2))) = ptx::pack_halves(x[2][c], x[3][c]);
    }
  }
}
