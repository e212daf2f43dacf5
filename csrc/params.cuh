// The one argument of every kernel. sageattn256/backends/cuda/params.py mirrors it.
#pragma once
#include "workspace.cuh"

struct Strides {
  i64 batch, head, token, channel;  // in elements

  DEVICE i64 of(int b, int h, int t) const { return b * batch + h * head + t * token; }
};

// The tokens of one batch entry. Packed sequences lie along the token axis.
struct Sequence {
  int query_start, queries, key_start, keys;
};

struct Params {
  const QType* q;
  const KType* k;
  const VType* v;
  QType* out;
  float* lse;  // may be null
  const MaskType* mask;
  const int *query_starts, *key_starts;  // null unless packed
  u8* workspace;

  Strides q_strides, k_strides, v_strides, out_strides, mask_strides;
  i64 tiles_at, scales_at, channels_at, coverage_at, live_at, partials_at, counters_at,
      runs_done_at;
  int batch, heads, kv_heads, heads_a_kv_head, queries, keys, head_dim;
  int packed_queries, packed_keys;
  int query_blocks, key_tiles;
  int mask_batches, mask_heads, mask_blocks;  // 1 where the mask broadcasts
  int live_cleared;  // by the host; if not, each word of live() has one writer
  int whole_items, splits, items, mixed_heads;       // see qattn/schedule.cuh
  int early_planes, early_runs, late_runs, staying;  // see fused/overlap.cuh; runs are a KV head's
  int causal;
  float scale;

  // Starts are clamped, since a graph replay may bring values that the host never saw.
  DEVICE Sequence sequence(int b) const {
    if (!query_starts) return {0, queries, 0, keys};
    const int q0 = clamp(query_starts[b], packed_queries), k0 = clamp(key_starts[b], packed_keys);
    const int nq = clamp(clamp(query_starts[b + 1], packed_queries) - q0, queries);
    const int nk = clamp(clamp(key_starts[b + 1], packed_keys) - k0, keys);
    return {q0, nq, k0, causal ? min(nk, nq) : nk};
  }

  DEVICE int kv_head(int head) const { return u32(head) / heads_a_kv_head; }
  DEVICE float& lse_of(int b, int head, int query) const {
    return lse[i64(b * heads + head) * queries + query];
  }

  // Each packed sequence may waste up to one tile, so its place needs no prefix sum.
  DEVICE int first_tile(int b, int kv_head, const Sequence& sequence) const {
    if (!query_starts) return (b * kv_heads + kv_head) * key_tiles;
    return kv_head * (packed_keys / kCtaK + batch) + sequence.key_start / kCtaK + b;
  }

  DEVICE Tile& tile(int index) const { return region<Tile>(tiles_at)[index]; }
  DEVICE TileScales& scales(int index) const { return region<TileScales>(scales_at)[index]; }
  DEVICE Channels& channels(int b, int kv_head) const {
    return region<Channels>(channels_at)[b * kv_heads + kv_head];
  }
  DEVICE Partial& partial(int piece, int row) const {
    return region<Partial>(partials_at)[i64(piece) * min(queries, kCtaQ) + row];
  }
  DEVICE Counters& counters() const { return *region<Counters>(counters_at); }
  DEVICE int& runs_done(int plane) const { return region<int>(runs_done_at)[plane]; }

  DEVICE Coverage* coverage(int b, int head, int block) const {
    const i64 plane = min(b, mask_batches - 1) * mask_heads + min(head, mask_heads - 1);
    return region<Coverage>(coverage_at) +
           (plane * mask_blocks + min(block, mask_blocks - 1)) * key_tiles;
  }

  // A bit for each key that some query attends to.
  DEVICE u32* live(int b, int kv_head) const {
    const int planes = min(mask_heads, kv_heads);
    const i64 plane = min(b, mask_batches - 1) * planes + min(kv_head, planes - 1);
    return region<u32>(live_at) + plane * key_tiles * (kCtaK / 32);
  }

 private:
  template <class T>
  DEVICE T* region(i64 at) const {
    return reinterpret_cast<T*>(workspace + at);
  }
  static DEVICE int clamp(int x, int top) { return max(0, min(x, top)); }
};

static_assert(sizeof(Params) == PARAMS_BYTES, "params.py disagrees about the argument");

// A block of queries of one head. qattn/schedule.cuh gives their order.
struct Rows {
  int b, head, kv_head, first_query;
  Sequence sequence;

  Rows() = default;
  DEVICE Rows(const Params& p, u32 block) {
    const u32 unmixed = p.batch * p.heads - p.mixed_heads;
    const bool mixed = block >= unmixed * p.query_blocks;
    const u32 index = mixed ? block - unmixed * p.query_blocks : block;
    const u32 period = mixed ? p.mixed_heads : p.query_blocks;
    const u32 plane = mixed ? unmixed + index % period : index / period;
    b = plane / p.heads, head = plane % p.heads, kv_head = p.kv_head(head);
    first_query = (p.query_blocks - 1 - (mixed ? index / period : index % period)) * kCtaQ;
    sequence = p.sequence(b);
  }
  DEVICE int count() const { return min(kCtaQ, sequence.queries - first_query); }
  DEVICE bool exist() const { return first_query < sequence.queries; }
  // The channels to read: none of a row beyond the end, which is then zeros.
  DEVICE int width(const Params& p, int row) const { return row < count() ? p.head_dim : 0; }
  DEVICE const Channels& channels(const Params& p) const { return p.channels(b, kv_head); }
  DEVICE const QType* query(const Params& p, int row) const {
    return p.q + p.q_strides.of(b, head, sequence.query_start + first_query + row);
  }
  DEVICE QType* output(const Params& p, int row) const {
    return p.out + p.out_strides.of(b, head, sequence.query_start + first_query + row);
  }
};
