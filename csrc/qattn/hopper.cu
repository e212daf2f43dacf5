// Attention on Hopper's wgmma.
//
// One block a multiprocessor stays for the whole call. Its producer warp draws items from a
// counter and streams their tiles into a ring of stages. Each consumer warpgroup takes 64 queries.
#include "fused/prepass.cuh"
#include "ptx/copy.cuh"
#include "ptx/wgmma.cuh"
#include "qattn/mask.cuh"
#include "qattn/output.cuh"

static_assert(kWarpQ == 16 && kCtaQ % 64 == 0, "wgmma gives each of four warps 16 rows");
constexpr int kConsumers = kCtaQ / 64, kThreads = 128 * (kConsumers + 1);
static_assert(kConsumers == 2 || kConsumers == 3, "the registers are shared out for these");
constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : 160;
constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;
// What the registers have room for: a second chunk of P times V, or the next tile's scores.
constexpr int kChunksInFlight = kConsumers == 2 ? 2 : 1;
constexpr bool kScoresAhead = kDim == 64;

// What a stage holds.
struct alignas(8) Label {
  u32 flags;
  int first_key;
  static constexpr u32 kOnEdge = 1, kReadsMask = 2, kLast = 4;  // of a tile
  static constexpr u32 kNoKeys = 8, kDone = 16;                 // instead of one
};

struct Shared {
  u32 bias_root[32];  // for wgmma_fill; first, as memcheck takes its operands for 4 KiB long
  Label labels[kStages];
  ptx::MBarrier full[kStages], empty[kStages];
  // Here because the main loop has no registers for them. The producer writes one while it can be
  // kStages items ahead of a consumer that still reads the one before those.
  Item items[kStages + 2];

  alignas(1024) QImage q;  // the swizzle repeats every 1024 bytes
  Tile tiles[kStages];
  TileScales scales[kStages];

  DEVICE Item& item(u32 count) { return items[count % (kStages + 2)]; }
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
  if (!kAligned) return;
  const int end = min(rows.first_query + kCtaQ, rows.sequence.queries);
  ROLLED
  for (int first = rows.first_query; first < end; first += 32) {
    const int query = min(first + lane_index(), end - 1);
    const QType* row = p.q + p.q_strides.of(rows.b, rows.head, rows.sequence.query_start + query);
    ROLLED
    for (int c = 0; c < p.head_dim; c += 64 / sizeof(QType)) ptx::prefetch_to_l2(row + c);
  }
}

// The whole warp runs this, in step: a lane that waited for the others would poll, and take issue
// slots from the consumers.
DEVICE void produce(const Params& p, Shared& shared) {
  Ring ring;
  // `stored` is the tile's place in the workspace, or negative for a label alone.
  auto send = [&](const Label& label, int stored) {
    ptx::MBarrier& full = shared.full[ring.stage];
    shared.empty[ring.stage].wait(ring.parity ^ 1);
    if (ptx::elect_one()) {
      shared.labels[ring.stage] = label;
      full.arrive_expecting(stored < 0 ? 0 : sizeof(Tile) + sizeof(TileScales));
      if (stored >= 0) {
        ptx::bulk_copy(shared.tiles[ring.stage], p.tile(stored), full);
        ptx::bulk_copy(shared.scales[ring.stage], p.scales(stored), full);
      }
    }
    ring.advance();
  };

  u32 count = 0;
  for (int index = blockIdx.x; index < p.items;) {
    Item& item = shared.item(count);
    const Item found(p, index);
    if (lane_index() == 0) item = found;
    __syncwarp();
    prefetch_queries(p, item.rows);
    ptx::wait_for_previous_kernel();

    if (item.rows.exist()) {
      ++count;
      const TileRange range(p, item);
      int tile = range.skip_empty(range.begin);
      if (tile >= range.end) send({Label::kNoKeys}, -1);
      ROLLED
      while (tile < range.end) {
        const TilePlace place = range.place(tile);
        const int next = range.skip_empty(tile + 1);
        const u32 flags = place.on_edge * Label::kOnEdge | place.reads_mask * Label::kReadsMask |
                          (next >= range.end) * Label::kLast;
        send({flags, place.first_key}, range.stored + tile);
        tile = next;
      }
    }
    if (lane_index() == 0) index = gridDim.x + atomicAdd(&p.counter(), 1);
    index = __shfl_sync(kWholeWarp, index, 0);
  }
  send({Label::kDone}, -1);
}

// Two warpgroups take turns on the tensor cores, so that one's softmax hides behind the other's
// products. A turn lasts from P times V until the next scores are started. Three warpgroups overlap
// well enough without.
struct Turns {
  static constexpr bool kTaken = kConsumers == 2;
  static constexpr int kFirstBarrier = 1 + kConsumers;
  int consumer;

  DEVICE void take() const {
    if (kTaken) ptx::barrier_sync(kFirstBarrier + consumer, 256);
  }
  DEVICE void pass() const {
    if (kTaken) ptx::barrier_arrive(kFirstBarrier + (consumer ^ 1), 256);
  }
};

DEVICE void start_scores(u32 (&scores)[kScores], const Shared& shared, int consumer,
                         const KImage& k) {
  const ptx::Descriptor<QImage::kWidth> a(ptx::shared_address(&shared.q) +
                                          QImage::unswizzled(64, 0) * consumer);
  const ptx::Descriptor<KImage::kWidth> b(ptx::shared_address(&k));
  constexpr bool kBiased = softmax::kScoreBias != 0;
  ptx::wgmma_begin();
  if (kBiased) ptx::wgmma_fill(scores, ptx::shared_address(shared.bias_root));
  ptx::wgmma_shared<kQkFormat, kBiased>(scores, a.plus(0), b.plus(0));
  UNROLL
  for (int step = 1; step < kQkSteps; ++step)
    ptx::wgmma_shared<kQkFormat, true>(scores, a.plus(QImage::unswizzled(0, 32 * step)),
                                       b.plus(KImage::unswizzled(0, 32 * step)));
  ptx::wgmma_commit();
}

// P times V, 64 channels at a time in the registers that the scores have left. `meanwhile` runs
// while the first chunks are multiplied, and `when_multiplied` before the last one is merged.
template <class Meanwhile, class WhenMultiplied>
DEVICE void add_values(Accumulator& result, const Probabilities& probabilities, const VImage& v,
                       Meanwhile meanwhile, WhenMultiplied when_multiplied) {
  constexpr int kChunks = kDim / 64;
  const ptx::Descriptor<VImage::kWidth> b(ptx::shared_address(&v));
  u32 products[kChunksInFlight][product_words(64)];
  auto start = [&](int chunk) {
    auto& product = products[chunk % kChunksInFlight];
    auto values = [&](int step) { return b.plus(VImage::unswizzled(64 * chunk, 32 * step)); };
    ptx::wgmma_begin();
    ptx::wgmma_registers<kPvFormat, false>(product, probabilities.words, values(0));
    UNROLL
    for (int step = 1; step < kPvSteps; ++step)
      ptx::wgmma_registers<kPvFormat, true>(product, probabilities.words + 4 * step, values(step));
    ptx::wgmma_commit();
  };

  UNROLL
  for (int chunk = 0; chunk < kChunksInFlight && chunk < kChunks; ++chunk) start(chunk);
  result.weigh(probabilities);
  meanwhile();
  UNROLL
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    auto& product = products[chunk % kChunksInFlight];
    if (chunk + 1 < kChunks) {
      ptx::wgmma_wait<kChunksInFlight - 1>(product);
    } else {
      ptx::wgmma_wait<0>(product);
      when_multiplied();
    }
    result.merge(64 * chunk, product);
    if (chunk + kChunksInFlight < kChunks) start(chunk + kChunksInFlight);
  }
}

DEVICE void consume(const Params& p, Shared& shared, int consumer) {
  auto row = [&] { return int(ptx::opaque(threadIdx.x) / 32 - 4) * 16; };
  const Turns turns = {consumer};
  if (consumer == 1) turns.pass();
  Ring ring;
  auto wait_for_stage = [&] { shared.full[ring.stage].wait(ring.parity); };
  auto release = [&](u32 stage) {
    __syncwarp();
    if (lane_index() == 0) shared.empty[stage].arrive();
  };
  ptx::wait_for_previous_kernel();

  for (u32 count = 0;; ++count) {
    wait_for_stage();
    const u32 first_flags = shared.labels[ring.stage].flags;
    if (first_flags & Label::kDone) break;
    const Item& item = shared.item(count);
    bool last = first_flags & Label::kNoKeys;
    if (last) release(ring.stage), ring.advance();

    float q_scale[2];
    quantize_queries(p, Rows(item.rows), row(), shared.q, q_scale);
    ptx::fence_async_proxy();
    ptx::barrier_sync(1 + consumer, 128);

    Accumulator result;
    u32 scores[kScores];
    auto score_stage = [&] { start_scores(scores, shared, consumer, shared.tiles[ring.stage].k); };
    if (kScoresAhead) score_stage();
    for (bool first = true; !last; first = false) {
      const u32 stage = ring.stage;
      const TileScales& scales = shared.scales[stage];
      const Label& label = shared.labels[stage];

      if (!kScoresAhead) score_stage();
      if (!first) turns.pass();
      const u32 flags = label.flags;
      auto place = [&](int first_key = 0) -> TilePlace {
        return {first_key, bool(flags & Label::kOnEdge), kReadsMask && flags & Label::kReadsMask};
      };
      const softmax::Factors factors(scales, q_scale, place().adds_bias());
      last = flags & Label::kLast;
      ptx::wgmma_wait<0>(scores);

      auto mask = [&](auto& logits) {
        if (place().masked()) apply_mask(p, item.rows, row(), place(label.first_key), logits);
      };
      Probabilities probabilities;
      softmax::of_tile(scores, scales, q_scale, factors, mask, probabilities,
                       [&] { result.compare(probabilities); });
      ptx::pin(probabilities.words);

      turns.take();
      ring.advance();
      add_values(result, probabilities, shared.tiles[stage].v, wait_for_stage, [&] {
        if (kScoresAhead) score_stage();
      });
      if (last) turns.pass();
      release(stage);
    }
    if (kScoresAhead) ptx::wgmma_wait<0>(scores);  // of no use, but cheaper than a branch around it
    store_result(p, Item(item), row(), result);
  }
  if (consumer == 0) turns.take();  // the last one passed
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hopper_attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  ptx::allow_next_kernel();
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(4 * kConsumers);
  }
  if (threadIdx.x < 32)
    shared.bias_root[threadIdx.x] = ptx::pack_halves(softmax::kBiasRoot, softmax::kBiasRoot);
  ptx::fence_async_proxy();
  __syncthreads();

  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), warpgroup = warp / 4;
  if (warpgroup == 0) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) produce(p, shared);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(p, shared, warpgroup - 1);
  }
}
