// Attention on Hopper's wgmma.
//
// One block an SM stays for the whole call. Its producer warp streams tiles into a ring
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
struct PingPong {
  static constexpr bool kLong = kDim == 64;
  int consumer;  // its barrier is 1 + consumer, its warpgroup's index

  DEVICE void acquire() const { ptx::barrier_sync(ptx::opaque(threadIdx.x) / 128, 256); }
  DEVICE void release() const {
    ptx::barrier_arrive(consumer + 1 < kConsumers ? consumer + 2 : 1, 256);
  }
};

DEVICE void start_scores(u32 (&scores)[kScores], const Shared& shared, int consumer,
                         const KTile& k) {
  const ptx::Descriptor<QTile::kWidth> a(ptx::shared_address(&shared.q) +
                                         QTile::unswizzled(64, 0) * consumer);
  const ptx::Descriptor<KTile::kWidth> b(ptx::shared_address(&k));
  constexpr bool kBiased = softmax::kScoreBias != 0;
  ptx::wgmma_begin();
  if (kBiased) ptx::wgmma_fill(scores, ptx::shared_address(shared.bias_root));
  ptx::wgmma_shared<kQkFormat, kBiased>(scores, a.plus(0), b.plus(0));
  UNROLL
  for (int step = 1; step < kQkSteps; ++step)
    ptx::wgmma_shared<kQkFormat, true>(scores, a.plus(QTile::unswizzled(0, 32 * step)),
                                       b.plus(KTile::unswizzled(0, 32 * step)));
  ptx::wgmma_commit();
}

// P times V, 64 channels at a time in the registers that the scores have left. `meanwhile` runs
// while the last chunk is multiplied, and `when_multiplied` before it is merged.
template <class Meanwhile, class WhenMultiplied>
DEVICE void add_values(Accumulator& result, const Probabilities& probabilities, const VTile& v,
                       Meanwhile meanwhile, WhenMultiplied when_multiplied) {
  constexpr int kChunks = kDim / 64;
  const ptx::Descriptor<VTile::kWidth> b(ptx::shared_address(&v));
  u32 products[kChunksInFlight][product_words(64)];
  auto start = [&](int chunk) {
    auto& product = products[chunk % kChunksInFlight];
    auto values = [&](int step) { return b.plus(VTile::unswizzled(64 * chunk, 32 * step)); };
    ptx::wgmma_begin();
    ptx::wgmma_registers<kPvFormat, false>(product, probabilities.words, values(0));
    UNROLL
    for (int step = 1; step < kPvSteps; ++step)
      ptx::wgmma_registers<kPvFormat, true>(product, probabilities.words + 4 * step, values(step));
    ptx::wgmma_commit();
  };

  UNROLL
  for (int chunk = 0; chunk < kChunksInFlight && chunk < kChunks; ++chunk) start(chunk);
  result.begin_tile(probabilities);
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
    result.accumulate(64 * chunk, product);
    if (chunk + kChunksInFlight < kChunks) start(chunk + kChunksInFlight);
  }
}

struct Consumer {
  const Params& p;
  Shared& shared;
  const int index;
  const PingPong ping_pong = {index};
  Ring ring = {};

  // This warp's first row in the block.
  static DEVICE int row() { return int(ptx::opaque(threadIdx.x) / 32 - 4) * 16; }
  DEVICE void wait_for_stage() { shared.full[ring.stage].wait(ring.parity); }
  DEVICE void release(u32 stage) {
    __syncwarp();
    if (ptx::elect_one()) shared.empty[stage].arrive();
  }

  DEVICE void run() {
    if (index == kConsumers - 1) ping_pong.release();
    Accumulator result;
    wait_for_stage();
    for (u32 count = 0;; ++count) {
      const WorkTile& work = shared.work(count);
      const Boundary& boundary = shared.stages[ring.stage].boundary;
      const u32 flags = shared.info[ring.stage].flags;
      // The queries arrive while the previous work tile's result is stored.
      QueryRows queries(p, Rows(work.rows), row());
      if (count) store_result(p, WorkTile(shared.work(count - 1)), boundary.spreads, row(), result);
      if (flags & StageInfo::kDone) break;

      float q_scale[2];
      queries.quantize(boundary.factors, p.scale, shared.q, row(), q_scale);
      start_lse(p, work.rows, row());
      ptx::fence_async_proxy();
      release(ring.stage);
      ring.advance();
      wait_for_stage();
      attend(work.rows, q_scale, !(flags & StageInfo::kLast), result);
    }
    if (index == 0) ping_pong.acquire();  // the last one passed
  }

  // Takes in a work tile's tiles. It leaves the ring on the next boundary, which has arrived.
  DEVICE void attend(const Rows& rows, const float (&q_scale)[2], bool has_tiles,
                     Accumulator& result) {
    u32 scores[kScores];
    auto score_stage = [&] {
      start_scores(scores, shared, index, shared.stages[ring.stage].tile.k);
      if (!PingPong::kLong) ping_pong.release();
    };
    auto wait_for_scores = [&] {
      ptx::wgmma_wait<0>(scores);
      if (PingPong::kLong) ping_pong.release();
    };
    ping_pong.acquire();  // which also waits for the other warps' rows of Q
    score_stage();        // also with no tile, so that clearing the result always hides behind it
    result = {};
    UNROLL
    for (auto& x : result.o) ptx::pin(x);
    if (!has_tiles) return wait_for_scores();

    for (;;) {
      const u32 stage = ring.stage;
      const TileScales& scales = shared.scales[stage];
      const StageInfo& info = shared.info[stage];
      const u32 flags = info.flags;
      auto mask = [&](auto& logits) {
        if (StageInfo::place(flags).masked())
          apply_mask(p, rows, row(), StageInfo::place(flags, info.first_key), logits);
      };
      Probabilities probabilities;
      softmax::of_tile(scores, scales, q_scale, StageInfo::place(flags), wait_for_scores, mask,
                       probabilities, [&] { result.check_max(probabilities); });
      ptx::pin(probabilities.words);

      ping_pong.acquire();
      ring.advance();
      add_values(
          result, probabilities, shared.stages[stage].tile.v, [&] { wait_for_stage(); },
          [&] { release(stage); });
      if (flags & StageInfo::kLast) break;
      score_stage();
    }
    ping_pong.release();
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
