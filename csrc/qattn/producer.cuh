// The ring of stages in Hopper's shared memory, and the warp that fills it.
//
// The producer draws work tiles from a counter. For each it sends a boundary, then the tiles of
// keys, and after the last one more boundary.
#pragma once
#include "fused/prepass.cuh"
#include "ptx/copy.cuh"
#include "qattn/gather.cuh"
#include "qattn/ring.cuh"
#include "qattn/schedule.cuh"

// What a stage holds.
struct alignas(8) StageInfo {
  u32 flags;
  int first_key;
  static constexpr u32 kOnEdge = 1, kReadsMask = 2, kOneGroup = 4;  // as in TilePlace
  static constexpr u32 kLast = 8;   // no more keys of this work tile follow
  static constexpr u32 kDone = 16;  // no work tile follows this boundary

  static DEVICE StageInfo of_tile(const TilePlace& place, bool last) {
    return {place.on_edge * kOnEdge | place.reads_mask * kReadsMask | place.one_group * kOneGroup |
                last * kLast,
            place.first_key};
  }
  static DEVICE TilePlace place(u32 flags, int first_key = 0) {
    return {first_key, bool(flags & kOnEdge), ::kReadsMask && flags & kReadsMask,
            bool(flags & kOneGroup)};
  }
};

// What the consumers need between two work tiles, and would wait long for in global memory.
struct Boundary {
  ValueSpreads spreads;  // of the one before
  QueryFactors factors;  // of the one after
};

union Stage {
  Tile tile;
  Boundary boundary;
};

struct Shared {
  u32 bias_root[32];  // for wgmma_fill; first, as memcheck takes its operands for 4 KiB long
  StageInfo info[kStages];
  ptx::MBarrier full[kStages], empty[kStages];
  // Here because the main loop has no registers for them. The producer writes one while it can be
  // kStages work tiles ahead of a consumer that still reads the one before those.
  WorkTile work_tiles[kStages + 2];

  TileScales scales[kStages];

  alignas(1024) QTile q;  // the swizzle repeats every 1024 bytes
  Stage stages[kStages];

  DEVICE WorkTile& work(u32 count) { return work_tiles[count % (kStages + 2)]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "variants.py allots too little shared memory");

// The producer is some tiles ahead, which is time enough to bring the next Q closer.
DEVICE void prefetch_queries(const Params& p, const Rows& rows) {
  if (!kAligned) return;
  const int count = rows.count();
  ROLLED
  for (int first = 0; first < count; first += 32) {
    const QType* row = rows.query(p, min(first + lane_index(), count - 1));
    ROLLED
    for (int c = 0; c < p.head_dim; c += 64 / sizeof(QType)) ptx::prefetch_to_l2(row + c);
  }
}

// The whole warp runs this, in step: a lane that waited for the others would poll, and take issue
// slots from the consumers.
DEVICE void produce(const Params& p, Shared& shared) {
  Ring<kStages> ring;
  u32 count = 0;  // of work tiles sent
  auto send = [&](const StageInfo& info, u32 bytes, auto copy) {
    ptx::MBarrier& full = shared.full[ring.stage];
    shared.empty[ring.stage].wait(ring.parity ^ 1);
    if (ptx::elect_one()) {
      shared.info[ring.stage] = info;
      full.arrive_expecting(bytes);
      copy(shared.stages[ring.stage], full);
    }
    ring.advance();
  };
  auto send_tile = [&](const StageInfo& info, const TileRange& range, int tile) {
    const ListedTile listed = kPooled ? range.list[tile] : ListedTile{};
    send(info, sizeof(Tile) + sizeof(TileScales), [&](Stage& stage, ptx::MBarrier& full) {
      TileScales& scales = shared.scales[ring.stage];
      auto copy = [&](auto& to, auto& from) { ptx::bulk_copy(to, from, full); };
      if constexpr (kPooled) {
        UNROLL
        for (int g = 0; g < kGroups; ++g)
          gather_group(p, range.stored, listed.groups[g], stage.tile, scales, g, copy, copy);
      } else {
        copy(stage.tile, p.tile(range.stored + tile));
        copy(scales, p.scales(range.stored + tile));
      }
    });
  };
  auto send_boundary = [&](u32 flags) {
    const bool before = count, after = flags != StageInfo::kDone;
    const u32 bytes = before * sizeof(ValueSpreads) + after * sizeof(QueryFactors);
    auto channels = [&](u32 of) -> auto& { return shared.work(of).rows.channels(p); };
    send({flags}, bytes, [&](Stage& stage, ptx::MBarrier& full) {
      if (before) ptx::bulk_copy(stage.boundary.spreads, channels(count - 1).v, full);
      if (after) ptx::bulk_copy(stage.boundary.factors, channels(count).q, full);
    });
  };
  auto publish = [&](const WorkTile& work) {
    __syncwarp();
    if (lane_index() == 0) shared.work(count) = work;
    __syncwarp();
  };

  for (;;) {
    const int drawn = lane_index() == 0 ? atomicAdd(&p.counters().work_tiles_drawn, 1) : 0;
    const int index = __shfl_sync(kWholeWarp, drawn, 0);
    if (index >= p.work_tiles) break;
    publish({p, index});
    const WorkTile& work = shared.work(count);
    if (!work.rows.exist()) continue;
    prefetch_queries(p, work.rows);
    wait_for_tiles(p, work.rows);

    const TileRange range(p, work);
    int tile = range.skip_empty(range.begin);
    send_boundary((tile >= range.end) * StageInfo::kLast);
    ++count;
    ROLLED
    while (tile < range.end) {
      const int next = range.skip_empty(tile + 1);
      send_tile(StageInfo::of_tile(range.place(tile, work.rows), next >= range.end), range, tile);
      tile = next;
    }
  }
  publish({});  // it has no rows for the consumers to load
  send_boundary(StageInfo::kDone);
  ptx::wait_for_previous_kernel();  // so that the call has ended when this kernel has
}
