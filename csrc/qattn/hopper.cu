// Attention on Hopper's wgmma.
//
// One block a multiprocessor stays for the whole call. Its producer warp draws items from a
// counter and streams their tiles into a ring of stages. Each consumer warpgroup takes 64 queries.
#include "fused/prepass.cuh"
#include "ptx/copy.cuh"
#include "ptx/wgmma.cuh"
#include "qattn/mask.cuh"
#include "qattn/output.cuh"

#ifndef TURNS
#define TURNS 1
#endif
#ifndef BUFFERS
#define BUFFERS (CTA_Q == 128 ? 2 : 1)
#endif
#ifndef WEIGH_FIRST
#define WEIGH_FIRST 0
#endif
#ifndef RING_TURNS
#define RING_TURNS 0
#endif
#ifndef PREFETCH
#define PREFETCH 1
#endif
static_assert(kWarpQ == 16 && kCtaQ % 64 == 0, "wgmma gives each of four warps 16 rows");
constexpr int kConsumers = kCtaQ / 64, kThreads = 128 * (kConsumers + 1);
constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : kConsumers == 3 ? 160 : 112;
constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 24;

// What a stage holds.
struct alignas(16) Label {
  int item;  // negative when the work is done
  int first_key;
  u32 flags;
  static constexpr u32 kOnEdge = 1, kReadsMask = 2, kLast = 4, kNoKeys = 8;
};

struct Shared {
  QImage q;
  Tile tiles[kStages];
  TileScales scales[kStages];
  Label labels[kStages];
  ptx::MBarrier full[kStages], empty[kStages];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "variants.py allots too little shared memory");

struct Ring {
  u32 stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// The producer is some tiles ahead, which is time enough to bring the next Q closer.
DEVICE void prefetch_queries(const Params& p, const Rows& rows) {
  if (!kAligned || !PREFETCH) return;
  const int end = min(rows.first_query + kCtaQ, rows.sequence.queries);
  ROLLED for (int query = rows.first_query + lane_index(); query < end; query += 32) {
    const QType* row = p.q + p.q_strides.of(rows.b, rows.head, rows.sequence.query_start + query);
    ROLLED for (int c = 0; c < p.head_dim; c += 64 / sizeof(QType)) ptx::prefetch_to_l2(row + c);
  }
}

DEVICE void produce(const Params& p, Shared& shared) {
  Ring ring;
  auto send = [&](const Label& label, int stored) {
    if (lane_index() == 0) {
      ptx::MBarrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      shared.labels[ring.stage] = label;
      if (stored < 0) {
        full.arrive();
      } else {
        full.arrive_expecting(sizeof(Tile) + sizeof(TileScales));
        ptx::bulk_copy(shared.tiles[ring.stage], p.tile(stored), full);
        ptx::bulk_copy(shared.scales[ring.stage], p.scales(stored), full);
      }
    }
    ring.advance();
  };

  int index = blockIdx.x;
  while (index < p.items) {
    const Item item(p, index);
    if (item.rows.exist()) {
      prefetch_queries(p, item.rows);
      const TileRange range(p, item);
      ptx::wait_for_previous_kernel();
      int tile = range.skip_empty(range.begin);
      if (tile >= range.end) send({index, 0, Label::kNoKeys}, -1);
      while (tile < range.end) {
        const TilePlace place = range.place(tile);
        const int next = range.skip_empty(tile + 1);
        const u32 flags = place.on_edge * Label::kOnEdge | place.reads_mask * Label::kReadsMask |
                          (next >= range.end) * Label::kLast;
        send({index, place.first_key, flags}, range.stored + tile);
        tile = next;
      }
    }
    ptx::wait_for_previous_kernel();
    if (lane_index() == 0) index = gridDim.x + atomicAdd(&p.counter(), 1);
    index = __shfl_sync(kWholeWarp, index, 0);
  }
  send({-1, 0, 0}, -1);
}

// Two warpgroups take turns on the tensor cores, so that one's softmax hides behind the other's
// products. With more of them, there is overlap enough without.
struct Turns {
  static constexpr bool kTaken = TURNS && (kConsumers == 2 || RING_TURNS);
  static constexpr int kFirstBarrier = 1 + kConsumers;
  int consumer;

  DEVICE void take() const { if (kTaken) ptx::barrier_sync(kFirstBarrier + consumer, 256); }
  DEVICE void pass() const { if (kTaken) ptx::barrier_arrive(kFirstBarrier + (consumer + 1 == kConsumers ? 0 : consumer + 1), 256); }
};

DEVICE void start_scores(u32 (&scores)[kScores], const QImage& q, int consumer, const KImage& k) {
  const ptx::Descriptor<QImage::kWidth> a(ptx::shared_address(&q) + QImage::unswizzled(64, 0) * consumer);
  const ptx::Descriptor<KImage::kWidth> b(ptx::shared_address(&k));
  ptx::wgmma_begin();
  ptx::wgmma_shared<kQkFormat, false>(scores, a.plus(0), b.plus(0));
  UNROLL for (int step = 1; step < kQkSteps; ++step)
    ptx::wgmma_shared<kQkFormat, true>(scores, a.plus(QImage::unswizzled(0, 32 * step)),
                                       b.plus(KImage::unswizzled(0, 32 * step)));
  ptx::wgmma_commit();
}

// P times V, 64 channels at a time in the registers that the scores have left. One chunk is merged
// while the next is multiplied.
DEVICE void add_values(Accumulator& result, Probabilities& probabilities, const VImage& v, const Turns& turns) {
  constexpr int kChunks = kDim / 64;
  const ptx::Descriptor<VImage::kWidth> b(ptx::shared_address(&v));
  constexpr int kBuffers = BUFFERS;
  u32 products[kBuffers][product_words(64)];
  auto start = [&](int chunk) {
    auto& product = products[chunk % kBuffers];
    ptx::wgmma_begin();
    ptx::wgmma_registers<kPvFormat, false>(product, probabilities.words,
                                           b.plus(VImage::unswizzled(64 * chunk, 0)));
    UNROLL for (int step = 1; step < kPvSteps; ++step)
      ptx::wgmma_registers<kPvFormat, true>(product, probabilities.words + 4 * step,
                                            b.plus(VImage::unswizzled(64 * chunk, 32 * step)));
    ptx::wgmma_commit();
    if (TURNS == 2 && chunk == kChunks - 1) turns.pass();
  };

  if (WEIGH_FIRST) result.weigh(probabilities);
  UNROLL for (int chunk = 0; chunk < kBuffers && chunk < kChunks; ++chunk) start(chunk);
  if (!WEIGH_FIRST) result.weigh(probabilities);
  UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
    if (chunk + 1 < kChunks) ptx::wgmma_wait<kBuffers - 1>(products[chunk % kBuffers]);
    else ptx::wgmma_wait<0>(products[chunk % kBuffers]);
    result.merge(64 * chunk, products[chunk % kBuffers]);
    if (chunk + kBuffers < kChunks) start(chunk + kBuffers);
  }
}

DEVICE void consume(const Params& p, Shared& shared, int consumer) {
  auto row = [&] { return int(ptx::opaque(threadIdx.x) / 32 - 4) * 16; };
  const Turns turns = {consumer};
  if (consumer == kConsumers - 1) turns.pass();
  Ring ring;
  auto release = [&] {
    __syncwarp();
    if (lane_index() == 0) shared.empty[ring.stage].arrive();
    ring.advance();
  };
  ptx::wait_for_previous_kernel();

  while (true) {
    shared.full[ring.stage].wait(ring.parity);
    const int index = shared.labels[ring.stage].item;
    if (index < 0) break;
    // Worked out again wherever it is needed: the main loop has no registers to keep it in.
    auto item = [&] { return Item(p, ptx::opaque(index)); };

    float q_scale[2];
    const bool no_keys = shared.labels[ring.stage].flags & Label::kNoKeys;
    if (no_keys) {
      release();
    } else {
      const Rows rows = item().rows;
      quantize_queries(p, rows.b, rows.head, rows.sequence, rows.first_query, row(), shared.q, q_scale);
      ptx::fence_async_proxy();
      ptx::barrier_sync(1 + consumer, 128);
    }

    Accumulator result;
    for (bool first = true, last = no_keys; !last; first = false) {
      shared.full[ring.stage].wait(ring.parity);
      u32 scores[kScores];
      start_scores(scores, shared.q, consumer, shared.tiles[ring.stage].k);
      if (TURNS == 1 && !first) turns.pass();
      const Label& label = shared.labels[ring.stage];
      const u32 flags = label.flags;
      ptx::wgmma_wait<0>(scores);

      auto mask = [&](float (&logits)[kScores]) {
        const TilePlace place = {label.first_key, bool(flags & Label::kOnEdge), bool(flags & Label::kReadsMask)};
        apply_mask(p, item().rows, row(), place, logits);
      };
      Probabilities probabilities;
      softmax::of_tile(scores, shared.scales[ring.stage], q_scale,
                       flags & (Label::kOnEdge | Label::kReadsMask), mask, probabilities);

      ptx::pin(probabilities.words);
      turns.take();
      add_values(result, probabilities, shared.tiles[ring.stage].v, turns);
      release();
      last = flags & Label::kLast;
      if (TURNS == 1 && last) turns.pass();
    }
    store_result(p, item(), row(), result);
  }
  if (consumer == 0) turns.take();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) hopper_attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];  // the swizzle repeats every 1024 bytes
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  ptx::allow_next_kernel();
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(4 * kConsumers);
    ptx::fence_async_proxy();
  }
  __syncthreads();

  const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    ptx::shrink_registers<kProducerRegisters>();
    if (threadIdx.x < 32) produce(p, shared);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(p, shared, warpgroup - 1);
  }
}
