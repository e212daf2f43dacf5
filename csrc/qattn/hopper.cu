// Attention on Hopper's wgmma.
//
// One block a multiprocessor stays for the whole call. Its producer warp streams tiles into a ring
// of stages. Each consumer warpgroup takes 64 queries.
#include "ptx/wgmma.cuh"
#include "qattn/mask.cuh"
#include "qattn/output.cuh"
#include "qattn/producer.cuh"

static_assert(kWarpQ == 16 && kCtaQ % 64 == 0, "wgmma gives each of four warps 16 rows");
constexpr int kConsumers = kCtaQ / 64;
static_assert(kConsumers == 2 || kConsumers == 3, "the registers are shared out for these");
static_assert(ATTENTION_THREADS == 128 * (kConsumers + 1), "one warpgroup more for the producer");
constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : 160;
constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;
constexpr int kChunksInFlight = kConsumers == 2 ? 2 : 1;  // of P times V, as registers allow

// The warpgroups take turns on the tensor cores, so that one's softmax hides behind another's
// products. A turn lasts from P times V until the next scores are started. At head_dim 64 that is
// too short to keep the warpgroups apart, and it lasts until they have arrived.
struct Turns {
  static constexpr bool kLong = kDim == 64;
  int consumer;  // its barrier is 1 + consumer, its warpgroup's index

  DEVICE void take() const { ptx::barrier_sync(ptx::opaque(threadIdx.x) / 128, 256); }
  DEVICE void pass() const {
    ptx::barrier_arrive(consumer + 1 < kConsumers ? consumer + 2 : 1, 256);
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
// while the last chunk is multiplied, and `when_multiplied` before it is merged.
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
  UNROLL
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    auto& product = products[chunk % kChunksInFlight];
    if (chunk + 1 < kChunks) {
      ptx::wgmma_wait<kChunksInFlight - 1>(product);
    } else {
      meanwhile();
      ptx::wgmma_wait<0>(product);
      when_multiplied();
    }
    result.merge(64 * chunk, product);
    if (chunk + kChunksInFlight < kChunks) start(chunk + kChunksInFlight);
  }
}

struct Consumer {
  const Params& p;
  Shared& shared;
  const int index;
  const Turns turns = {index};
  Ring ring = {};

  // This warp's first row in the block.
  static DEVICE int row() { return int(ptx::opaque(threadIdx.x) / 32 - 4) * 16; }
  DEVICE void wait_for_stage() { shared.full[ring.stage].wait(ring.parity); }
  DEVICE void release(u32 stage) {
    __syncwarp();
    if (ptx::elect_one()) shared.empty[stage].arrive();
  }

  DEVICE void run() {
    if (index == kConsumers - 1) turns.pass();
    Accumulator result;
    wait_for_stage();
    for (u32 count = 0;; ++count) {
      const Item& item = shared.item(count);
      const Boundary& boundary = shared.stages[ring.stage].boundary;
      const u32 flags = shared.labels[ring.stage].flags;
      // The queries arrive while the previous item's result is stored.
      QueryRows queries(p, Rows(item.rows), row());
      if (count) store_result(p, Item(shared.item(count - 1)), boundary.spreads, row(), result);
      if (flags & Label::kDone) break;

      float q_scale[2];
      queries.quantize(boundary.factors, p.scale, shared.q, row(), q_scale);
      start_lse(p, item.rows, row());
      ptx::fence_async_proxy();
      release(ring.stage);
      ring.advance();
      wait_for_stage();
      attend(item.rows, q_scale, !(flags & Label::kLast), result);
    }
    if (index == 0) turns.take();  // the last one passed
  }

  // Takes in an item's tiles. It leaves the ring on the next boundary, which has arrived.
  DEVICE void attend(const Rows& rows, const float (&q_scale)[2], bool has_tiles,
                     Accumulator& result) {
    u32 scores[kScores];
    auto score_stage = [&] {
      start_scores(scores, shared, index, shared.stages[ring.stage].tile.k);
      if (!Turns::kLong) turns.pass();
    };
    auto wait_for_scores = [&] {
      ptx::wgmma_wait<0>(scores);
      if (Turns::kLong) turns.pass();
    };
    turns.take();   // which also waits for the other warps' rows of Q
    score_stage();  // also with no tile, so that clearing the result always hides behind it
    result = {};
    UNROLL
    for (auto& x : result.sum) ptx::pin(x);
    if (!has_tiles) return wait_for_scores();

    for (;;) {
      const u32 stage = ring.stage;
      const TileScales& scales = shared.scales[stage];
      const Label& label = shared.labels[stage];
      const u32 flags = label.flags;
      auto mask = [&](auto& logits) {
        if (Label::place(flags).masked())
          apply_mask(p, rows, row(), Label::place(flags, label.first_key), logits);
      };
      Probabilities probabilities;
      softmax::of_tile(scores, scales, q_scale, Label::place(flags), wait_for_scores, mask,
                       probabilities, [&] { result.compare(probabilities); });
      ptx::pin(probabilities.words);

      turns.take();
      ring.advance();
      add_values(
          result, probabilities, shared.stages[stage].tile.v, [&] { wait_for_stage(); },
          [&] { release(stage); });
      if (flags & Label::kLast) break;
      score_stage();
    }
    turns.pass();
  }
};

extern "C" __global__ void __launch_bounds__(ATTENTION_THREADS, 1)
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
    Consumer{p, shared, warpgroup - 1}.run();
  }
}
