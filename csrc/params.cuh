// The one argument of every kernel.
#pragma once
#include "rows.cuh"
#include "workspace.cuh"

// The tokens of one batch entry. Packed sequences lie along the token axis.
struct Sequence {
  int query_start, queries, key_start, keys;
};

// An array in the workspace.
template <class T>
struct Region {
  i64 offset;  // in bytes
};

// backends/cuda/structs.py reads this declaration, so the host always has the same fields.
struct Arguments {
  // The pointers change from call to call. All else is fixed for a problem.
  const QType* q;
  const KType* k;
  const VType* v;
  QType* out;
  float* lse;  // may be null
  const MaskType* mask;
  const int* query_starts;  // null unless packed
  const int* key_starts;
  const bool* block_mask;
  u8* workspace;
  // Under kPooled, the `Selection` of backends/cuda/sparse.py.
  const int* order;
  const int* query_order;
  u32* unmasked_positions;
  const KType* pooled_k;
  const VType* pooled_v;
  const float* pooled_bias;
  const ListedTile* lists;
  const int2* list_ranges;
  const KeyBits* stand_ins;

  Strides q_strides, k_strides, v_strides, out_strides, mask_strides, block_strides;
  // The mask's regions come first, so that groups of heads can share them.
  Region<Coverage> coverage_region;
  Region<KeyBits> mask_bit_region;
  Region<u32> unmasked_region;
  Region<Tile> tile_region;
  Region<TileScales> scale_region;
  Region<Channels> channel_region;
  Region<Partial> partial_region;
  Region<Counters> counter_region;
  Region<int> runs_done_region;
  int batch, heads, kv_heads, heads_per_kv_head, queries, keys, head_dim;
  int packed_queries, packed_keys;
  int query_blocks, key_tiles, pools, pooled_tiles;  // key_tiles includes pooled_tiles
  int mask_batches, mask_heads, mask_blocks;         // 1 where the mask broadcasts
  int mask_rows;  // a block has one row of a mask that broadcasts over queries
  int blocks_per_mask_row, tiles_per_mask_column;  // of the block mask
  int unmasked_cleared;  // by the host; if not, each word of unmasked() has one writer
  int unsplit_work_tiles, kv_splits, work_tiles, interleaved_heads;  // see qattn/schedule.cuh
  int early_heads, early_runs, late_runs, prepass_sms;               // see fused/overlap.cuh
  int causal;
  float scale;
};

struct Params : Arguments {
  // Starts are clamped, since a graph replay may bring values that the host never saw.
  DEVICE Sequence sequence(int b) const {
    if (!query_starts) return {0, queries, 0, keys};
    const int q0 = clamp(query_starts[b], packed_queries), k0 = clamp(key_starts[b], packed_keys);
    const int nq = clamp(clamp(query_starts[b + 1], packed_queries) - q0, queries);
    const int nk = clamp(clamp(key_starts[b + 1], packed_keys) - k0, keys);
    return {q0, nq, k0, causal ? min(nk, nq) : nk};
  }

  DEVICE int kv_head(int head) const { return u32(head) / heads_per_kv_head; }
  // The token at a position. One beyond the end is never read.
  DEVICE int token(int b, int kv_head, int position) const {
    return kPooled ? order[i64(b * kv_heads + kv_head) * keys + min(position, keys - 1)] : position;
  }
  DEVICE int query_token(int b, int kv_head, int position) const {
    if (!kPooled) return position;
    return query_order[i64(b * kv_heads + kv_head) * queries + min(position, queries - 1)];
  }
  // A pooled key's place among those of all heads. Those beyond the end repeat the last one.
  DEVICE i64 pool(int b, int kv_head, u32 index) const {
    return i64(b * kv_heads + kv_head) * pools + min(index, pools - 1);
  }

  // Each packed sequence may waste up to one tile, so its place needs no prefix sum.
  DEVICE int first_tile(int b, int kv_head, const Sequence& sequence) const {
    if (!query_starts) return (b * kv_heads + kv_head) * key_tiles;
    return kv_head * (packed_keys / kCtaK + batch) + sequence.key_start / kCtaK + b;
  }

  DEVICE Tile& tile(int index) const { return at(tile_region)[index]; }
  DEVICE TileScales& scales(int index) const { return at(scale_region)[index]; }
  DEVICE Channels& channels(int b, int kv_head) const {
    return at(channel_region)[b * kv_heads + kv_head];
  }
  DEVICE Partial& partial(int split, int row) const {
    return at(partial_region)[i64(split) * min(queries, kCtaQ) + row];
  }
  DEVICE Counters& counters() const { return *at(counter_region); }
  DEVICE int& runs_done(int batch_head) const { return at(runs_done_region)[batch_head]; }

  DEVICE Coverage* coverage(int b, int head, int block) const {
    return at(coverage_region) + mask_block(b, head, block) * u32(key_tiles);
  }
  DEVICE KeyBits& mask_bits(int b, int head, int block, int tile, int row) const {
    const i64 index = mask_block(b, head, block) * u32(key_tiles) + tile;
    return at(mask_bit_region)[index * u32(mask_rows) + (mask_rows > 1 ? row : 0)];
  }

  // A bit for each key that some query attends to.
  DEVICE u32* unmasked(int b, int kv_head) const {
    if (kPooled) return unmasked_positions + i64(b * kv_heads + kv_head) * (pooled_tiles * kCtaK);
    const int kv_heads_of_mask = min(mask_heads, kv_heads);
    const i64 batch_head =
        min(b, mask_batches - 1) * kv_heads_of_mask + min(kv_head, kv_heads_of_mask - 1);
    return at(unmasked_region) + batch_head * key_tiles * (kCtaK / 32);
  }

  template <class T>
  DEVICE T* at(Region<T> region) const {
    return reinterpret_cast<T*>(workspace + ptx::opaque(region.offset));
  }

 private:
  DEVICE u64 mask_block(u32 b, u32 head, u32 block) const {
    const u32 batch_head = (mask_batches > 1 ? b : 0) * mask_heads + (mask_heads > 1 ? head : 0);
    return batch_head * mask_blocks + (mask_blocks > 1 ? block : 0);
  }
  static DEVICE int clamp(int x, int limit) { return max(0, min(x, limit)); }
};

static_assert(sizeof(Params) == PARAMS_BYTES, "every field belongs in Arguments");
// Checks for each Region<T> that the host allots sizeof(T) an element.
ASSERT_ELEMENT_SIZES

// A block of queries of one head. qattn/schedule.cuh gives their order.
struct Rows {
  int b, head, kv_head, first_query;
  Sequence sequence;
  const KeyBits* mask_bits;  // of its first row and tile

  Rows() = default;
  DEVICE Rows(const Params& p, int b, int head, int block, const Sequence& sequence)
      : b(b), head(head), kv_head(p.kv_head(head)), first_query(block * kCtaQ), sequence(sequence) {
    if (kPooled) mask_bits = p.stand_ins + index(p) * u32(p.pooled_tiles);
    else if (kReadsMask && kBoolMask) mask_bits = &p.mask_bits(b, head, block, 0, 0);
  }
  DEVICE Rows(const Params& p, u32 block) {
    const u32 in_order = p.batch * p.heads - p.interleaved_heads;
    const bool interleaved = block >= in_order * p.query_blocks;
    const u32 index = interleaved ? block - in_order * p.query_blocks : block;
    const u32 period = interleaved ? p.interleaved_heads : p.query_blocks;
    const u32 batch_head = interleaved ? in_order + index % period : index / period;
    const int entry = batch_head / p.heads, rank = interleaved ? index / period : index % period;
    *this = Rows(p, entry, batch_head % p.heads, kPooled ? rank : p.query_blocks - 1 - rank,
                 p.sequence(entry));
  }
  // Among the blocks of all heads.
  DEVICE u64 index(const Params& p) const {
    return u32(b * p.heads + head) * p.query_blocks + u32(first_query) / kCtaQ;
  }
  DEVICE const ListedTile* list(const Params& p) const {
    return p.lists + index(p) * u32(p.key_tiles);
  }
  DEVICE int count() const { return min(kCtaQ, sequence.queries - first_query); }
  DEVICE bool exist() const { return first_query < sequence.queries; }
  // The channels to read: none of a row beyond the end, which is then zeros.
  DEVICE int width(const Params& p, int row) const { return row < count() ? p.head_dim : 0; }
  DEVICE const Channels& channels(const Params& p) const { return p.channels(b, kv_head); }
  DEVICE int token(const Params& p, int row) const {
    return sequence.query_start + p.query_token(b, kv_head, first_query + row);
  }
  DEVICE const QType* query(const Params& p, int row) const {
    return p.q + p.q_strides.of(b, head, token(p, row));
  }
  DEVICE QType* output(const Params& p, int row) const {
    return p.out + p.out_strides.of(b, head, token(p, row));
  }
  DEVICE float& lse(const Params& p, int query) const {
    const int entry = p.query_starts ? 0 : b;  // packed sequences are one
    return p.lse[i64(entry * p.heads + head) * p.packed_queries + token(p, query - first_query)];
  }
};
