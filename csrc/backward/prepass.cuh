// The kernels that run before the three passes. After classify_mask, and `statistics` for each of
// the two pairs, they quantize as the forward pass does, so that P agrees with the saved LSE.
#pragma once
#include "backward/params.cuh"
#include "backward/restore.cuh"
#include "fused/quantize_qk.cuh"
#include "fused/statistics.cuh"
#include "ptx/copy.cuh"
#include "qattn/softmax.cuh"
#if HAS_ATTN_MASK || HAS_BLOCK_MASK
#include "fused/classify_mask.cuh"
#endif

// Fills tile.v with the bytes of tile.k, in the order that transpose_pad_permute gives V. A thread
// takes four tokens by 16 bytes, which store_channels filled with an octet from each of two blocks.
// For unsigned weights the bytes are stored plus 128, as V's are.
template <int kThreads, Format kFormat>
DEVICE void transpose(Tile& tile) {
  constexpr int kQuads = kTileTokens / 4, kPieces = kQuads * kDim / 16;
  ROLLED
  for (int first = 0; first < kPieces; first += kThreads) {
    const int piece = first + threadIdx.x, quad = piece % kQuads, chunk = piece / kQuads;
    if (kPieces % kThreads && piece >= kPieces) return;
    u32 words[4][4];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int token = quad / 4 * 16 + quad % 4 * 2 + i % 2 + i / 2 * 8;
      const uint4 x = tile.k.at<uint4>(token, 16 * chunk);
      words[i][0] = x.x, words[i][1] = x.y, words[i][2] = x.z, words[i][3] = x.w;
    }
    UNROLL
    for (int byte = 0; byte < 16; ++byte) {
      const u32 pick = byte % 4 * 0x11 + 0x40;
      const u32 low = __byte_perm(words[0][byte / 4], words[1][byte / 4], pick);
      const u32 high = __byte_perm(words[2][byte / 4], words[3][byte / 4], pick);
      tile.v.at<u32>(chunk / 4 * 64 + chunk % 4 * 2 + byte % 2, 4 * quad, byte / 2 * 8) =
          __byte_perm(low, high, 0x5410) ^ (kFormat == Format::uint8 ? 0x80808080 : 0);
    }
  }
}

// A block takes one tile of K or of V.
extern "C" __global__ void __launch_bounds__(kGroupThreads, QUANTIZE_BLOCKS)
    prepare_keys(const __grid_constant__ BackwardParams both) {
  const bool values = blockIdx.x % 2;
  const Params& p = values ? both.ov : both.qk;
  const u32 tile = blockIdx.x / 2 % p.key_tiles;
  Run run(p, blockIdx.x / 2 / p.key_tiles, 0, 1);
  run.begin = tile * kTileTokens;
  if (run.begin >= run.end) return wait_for_statistics(p);
  run.end = run.begin + kTileTokens;
  quantize_keys(p, run);
  __syncthreads();

  const int stored = run.first_tile + tile;
  if (!values) transpose<kGroupThreads, Format::int8>(p.tile(stored));
  static_assert(kGroupThreads >= kTileTokens, "a thread for each key");
  const int key = threadIdx.x;
  if (key >= kTileTokens) return;
  const float found = p.scales(stored).k_of_key(key);
  const bool masked = run.begin + key >= run.sequence.keys || __float_as_int(found) < 0;
  // Nothing of a key that is not finite may reach the rows that mask it. The others have it in
  // their output. The scale has few enough bits for the bias to cancel exactly.
  const float scale = fabsf(found) < 0x1p100f && !masked ? found : kQkScaleFloor;
  TileTerms& terms = both.keys(stored).terms;
  (values ? terms.dp_scale : terms.k_scale).set(key, scale);
  if (!values) terms.log_p[key] = {scale, masked ? -infinity() : -kScoreBias * scale};
}

// rowsum(dO * O) of a thread's two rows, less what V's mean adds. It is taken from the rounded dO,
// whose error then cancels in dP - delta. `nonzero` tells whether a row of that has any entry.
DEVICE void find_delta(const Params& p, const Rows& rows, int row, QTile& d_out,
                       const float (&scales)[2], float (&delta)[2], bool (&nonzero)[2]) {
  const Channels& channels = rows.channels(p);
  const int channel = 4 * first_column();
  float sum[2] = {};
  u64 any_bytes[2] = {};
  UNROLL_BY(4)
  for (int first = 0; first < kDim; first += 32) {
    Octet<bfloat16> rotated[2];
    Octet<QType> out[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const int own = row + row_in_fragment(r);
      out[r] = Row<QType>(rows.output(p, own), 1, channel, rows.width(p, own)).load(first);
      const u64 bytes = d_out.at<u64>(own, first / 64 * 64 + 2 * channel + first % 64 / 4);
      any_bytes[r] |= bytes;
      auto bits = [&](int i) { return __float_as_uint(static_cast<signed char>(bytes >> 8 * i)); };
      UNROLL
      for (int i = 0; i < 4; ++i)
        rotated[r].words[i] = __byte_perm(bits(2 * i), bits(2 * i + 1), 0x7632);
    }
    float rounded[2][8], mean[8];
    restore<Restore::queries>(rotated, channels.q, first, rounded);
    load_floats(mean, channels.k_mean + first + channel);
    UNROLL
    for (int i = 0; i < 16; ++i)
      sum[i / 8] += rounded[i / 8][i % 8] * (out[i / 8][i % 8] - mean[i % 8]);
  }
  UNROLL
  for (int r = 0; r < 2; ++r) {
    delta[r] = across_lanes<Sum, 4>(sum[r]) * scales[r];
    nonzero[r] = across_lanes<Max, 4>(any_bytes[r] != 0);
  }
}

// A block takes one tile of Q and dO, and a warp 16 rows of it.
constexpr int kQueryThreads = 2 * kTileTokens;
extern "C" __global__ void __launch_bounds__(kQueryThreads)
    prepare_queries(const __grid_constant__ BackwardParams both) {
  const Params &qk = both.qk, &ov = both.ov;
  const u32 tile = blockIdx.x % qk.query_blocks, batch_head = blockIdx.x / qk.query_blocks;
  const int b = batch_head / qk.heads, row = threadIdx.x / 32 * 16;
  const Rows rows(qk, b, batch_head % qk.heads, tile, qk.sequence(b));
  if (const int own = threadIdx.x / 2; kAligned && own < rows.count()) {
    for (int c = threadIdx.x % 2 * 64 / sizeof(QType); c < qk.head_dim; c += 128 / sizeof(QType))
      ptx::prefetch_to_l2(rows.query(ov, own) + c), ptx::prefetch_to_l2(rows.output(ov, own) + c);
  }
  QueryRows queries(qk, rows, row);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (!rows.exist() || !rows.sequence.keys) return;

  const int stored = both.first_query_tile(b, rows.head, rows.sequence) + tile;
  const Side side = both.queries(stored, Pass::dq);
  float q_scale[2], d_out_scale[2], delta[2];
  queries.quantize(rows.channels(qk).q, qk.scale, side.scores.k, row, q_scale);
  // As sm_scale, ln 2 cancels the factor that takes logits to log2.
  QueryRows(ov, rows, row).quantize(rows.channels(ov).q, kLn2, side.dp.k, row, d_out_scale);
  UNROLL
  for (float& scale : d_out_scale) scale = PerToken::rounded(scale);
  __syncthreads();
  bool has_d_out[2];
  find_delta(ov, rows, row, side.dp.k, d_out_scale, delta, has_d_out);

  UNROLL
  for (int r = 0; r < 2; ++r) {
    const int own = row + row_in_fragment(r), query = rows.first_query + min(own, rows.count() - 1);
    const float shift = logit_of_mean(qk, rows, own), lse = rows.lse(qk, query);
    if (first_column()) continue;
    // The scale is never zero, for a masked key's -inf.
    Affine log_p = {q_scale[r] + kQkScaleFloor, (shift - lse) * kLog2E};
    const float d_lse = ov.lse ? rows.lse(ov, query) : 0;
    Affine dp = {d_out_scale[r], d_lse - delta[r]};
    QueryRecord::ForJudge record = {log_p.scale, has_d_out[r] ? dp.scale : 0};
    // Behind the lowest float, a row's LSE has no bits left for its sum. If the row has a gradient,
    // which padding has not, that is left to the fallback.
    const bool fully_masked = own >= rows.count() || lse == -infinity();
    if (fully_masked || fabsf(lse - shift) > kLargestLse) {
      record = {!fully_masked && (has_d_out[r] || dp.offset != 0) ? infinity() : 0};
      log_p = {1, -infinity()}, dp = {0, 0};
    }
    record.excess = dp.offset - PerToken::rounded(dp.offset);
    both.records(b, rows.head, rows.sequence)[rows.first_query + own].for_judge = record;
    side.terms.log_p[own] = log_p, side.terms.dp_scale.set(own, dp.scale);
    side.terms.dp_offset.set(own, dp.offset);
    TileTerms& for_dv = both.queries(stored, Pass::dv).terms;
    if (kHandsOverP) for_dv.dp_scale.set(own, dp.scale);
    else log_p.offset += ptx::log2(dp.scale);
    for_dv.log_p[own] = log_p;
  }
  transpose<kQueryThreads, Format::int8>(side.scores);
  transpose<kQueryThreads, Format::uint8>(side.dp);
}
