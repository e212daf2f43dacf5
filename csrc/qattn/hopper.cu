// Attention on Hopper's wgmma.
//
// Blocks are persistent. Each has a producer warp, which streams tiles of keys into a ring of
// stages, and consumer warpgroups, which take 64 queries each.
#include "ptx/wgmma.cuh"
#include "qattn/linear.cuh"
#include "qattn/output.cuh"
#include "qattn/producer.cuh"

static_assert(kWarpQ == 16 && kCtaQ % 64 == 0, "wgmma gives each of four warps 16 rows");
constexpr int kConsumers = kCtaQ / 64;
static_assert(kConsumers <= 3, "the registers are shared out for these");
static_assert(ATTENTION_THREADS == 128 * (kConsumers + 1), "one warpgroup more for the producer");
constexpr int kConsumerRegisters = kConsumers == 1 ? 232 : kConsumers == 2 ? 240 : 160;
constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 24;
// With registers to spare, the next scores are started before the last product is added to O.
// With four groups a tile, as under kPooled, that is slower.
constexpr bool kScoresFirst = kConsumers < 3 && kDim <= 128 && !kPooled;

// Ping-pong: the warpgroups take turns on the tensor cores, so that one's softmax hides behind
// another's products. A turn lasts from P times V until the next scores are started. At head_dim 64
// that is too short to keep exp2's warpgroups apart, and it lasts until the scores have arrived. A
// lone warpgroup shares its SM with another block instead.
struct PingPong {
  static constexpr bool kLong = kDim == 64 && !kLinear;
  const int index;  // of the consumer; barrier 0 is the whole block's

  DEVICE void acquire() const { ptx::barrier_sync(1 + index, kConsumers == 1 ? 128 : 256); }
  DEVICE void release() const {
    if (kConsumers > 1) ptx::barrier_arrive(index == kConsumers - 1 ? 1 : 2 + index, 256);
  }
};

// P times V, a chunk of 64 channels at a time, in the registers that the scores have left.
struct ValueProducts {
  static constexpr int kChunks = kDim / 64;
  static constexpr int kInFlight = kConsumers == 3 || kChunks == 1 ? 1 : 2;  // as registers allow
  const Probabilities& probabilities;
  const ptx::Descriptor<VTile::kWidth> v;
  u32 products[kInFlight][product_words(64)];

  // Starts the first chunks.
  DEVICE ValueProducts(const Probabilities& probabilities, const VTile& tile)
      : probabilities(probabilities), v(ptx::shared_address(&tile)) {
    UNROLL
    for (int chunk = 0; chunk < kInFlight; ++chunk) start(chunk);
  }

  DEVICE void start(int chunk) {
    auto& product = products[chunk % kInFlight];
    auto values = [&](int step) { return v.plus(VTile::unswizzled(64 * chunk, 32 * step)); };
    ptx::wgmma_begin();
    ptx::wgmma_registers<kPvFormat, false>(product, probabilities.words, values(0));
    UNROLL
    for (int step = 1; step < kPvSteps; ++step)
      ptx::wgmma_registers<kPvFormat, true>(product, probabilities.words + 4 * step, values(step));
    ptx::wgmma_commit();
  }

  DEVICE void add_all_but_last(Accumulator& result) {
    UNROLL
    for (int chunk = 0; chunk + 1 < kChunks; ++chunk) {
      ptx::wgmma_wait<kInFlight - 1>(products[chunk % kInFlight]);
      result.accumulate(64 * chunk, products[chunk % kInFlight]);
      if (chunk + kInFlight < kChunks) start(chunk + kInFlight);
    }
  }
  DEVICE void wait_for_last() { ptx::wgmma_wait<0>(products[kInFlight - 1]); }
  DEVICE void add_last(Accumulator& result) {
    result.accumulate(kDim - 64, products[kInFlight - 1]);
  }
};

// Compiler barriers. Without them, the work on these values would sink to where they are next used.
template <class T, int N>
DEVICE void finish(T (&values)[N]) {
  UNROLL
  for (T& x : values) ptx::pin(x);
}
template <bool kInHalves>
DEVICE void finish_sums(OutputAccumulator<kInHalves>& result) {
  if constexpr (kIntegerPv && !kInHalves) finish(result.offsets);
  ptx::arithmetic_fence();
}

struct Consumer {
  const Params& p;
  Shared& shared;
  const int index;
  const PingPong ping_pong = {index};
  Ring<kStages> ring = {};

  // This warp's first row in the block.
  static DEVICE int row() { return int(ptx::opaque(threadIdx.x) / 32 - 4) * 16; }
  DEVICE void wait_for_stage() { shared.full[ring.stage].wait(ring.parity); }
  DEVICE void release_stage(u32 stage) {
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
      release_stage(ring.stage);
      ring.advance();
      wait_for_stage();
      attend(work.rows, q_scale, queries.norm, !(flags & StageInfo::kLast), result);
    }
    if (index == 0) ping_pong.acquire();  // the last turn
  }

  // Q times the keys of the current stage.
  DEVICE void start_scores(Scores& scores) const {
    const ptx::Descriptor<QTile::kWidth> q(ptx::shared_address(&shared.q) +
                                           QTile::unswizzled(64, 0) * index);
    const ptx::Descriptor<KTile::kWidth> k(ptx::shared_address(&shared.stages[ring.stage].tile.k));
    constexpr bool kBiased = kProductBias != 0;
    ptx::wgmma_begin();
    if (kBiased) ptx::wgmma_fill(scores, ptx::shared_address(shared.bias_root));
    ptx::wgmma_shared<kQkFormat, kBiased>(scores, q.plus(0), k.plus(0));
    UNROLL
    for (int step = 1; step < kQkSteps; ++step)
      ptx::wgmma_shared<kQkFormat, true>(scores, q.plus(QTile::unswizzled(0, 32 * step)),
                                         k.plus(KTile::unswizzled(0, 32 * step)));
    ptx::wgmma_commit();
    if (!PingPong::kLong) ping_pong.release();
  }

  // end_long_turn waits for the scores where turns are long, and wait_for_scores elsewhere.
  DEVICE void end_long_turn(Scores& scores) const {
    if (PingPong::kLong) ptx::arithmetic_fence(), ptx::wgmma_wait<0>(scores), ping_pong.release();
  }
  static DEVICE void wait_for_scores(Scores& scores) {
    if (!PingPong::kLong) ptx::wgmma_wait<0>(scores);
  }
  // Waits for scores that were started on a boundary, which holds no keys.
  DEVICE void discard_scores(Scores& scores) const {
    end_long_turn(scores);
    wait_for_scores(scores);
  }

  // The main loop, over one work tile's keys. It ends on the next boundary, which has arrived.
  DEVICE void attend(const Rows& rows, const float (&q_scale)[2], float q_norm, bool has_keys,
                     Accumulator& result) {
    Scores scores;
    ping_pong.acquire();   // which also waits for the other warps' rows of Q
    start_scores(scores);  // also with no keys, so that clearing O always hides behind it
    result = {};
    finish(result.o);
    if (!has_keys) return discard_scores(scores);

    for (;;) {
      const u32 stage = ring.stage, flags = shared.info[stage].flags;

      // The softmax's path is chosen before the wait, and check_max hides among its exponentials.
      const Softmax softmax(shared.scales[stage], q_scale);
      const PlainSoftmax plain(softmax, q_norm, StageInfo::place(flags));
      end_long_turn(scores);
      Probabilities probabilities;
      if (__builtin_expect(plain.applies, true)) {
        wait_for_scores(scores);
        probabilities = plain(scores);
        result.check_max(probabilities);
      } else {
        const TileMask mask(p, rows, row(), StageInfo::place(flags, shared.info[stage].first_key));
        const u32 warp_flags = softmax.flags_of_warp(mask.place);
        if (warp_flags == GroupScales::kByValue) {
          wait_for_scores(scores), add_missing_bias(scores);
          mask.apply(scores);
          probabilities = softmax.by_value<false>(scores);
          result.check_max(probabilities);
        } else {
          wait_for_scores(scores), add_missing_bias(scores);
          probabilities = softmax.general(scores, mask, warp_flags, result.o);
          result.check_max(probabilities);
          result.add_general(probabilities);
        }
      }
      ptx::pin(probabilities.words);

      ping_pong.acquire();
      ring.advance();
      ValueProducts products(probabilities, shared.stages[stage].tile.v);
      result.begin_tile(probabilities);
      finish_sums(result);  // while the first product runs
      products.add_all_but_last(result);
      const bool last = shared.info[stage].flags & StageInfo::kLast;  // again, to save a register
      wait_for_stage();
      products.wait_for_last();
      release_stage(stage);
      if (kScoresFirst) start_scores(scores);
      products.add_last(result);
      if (kScoresFirst) finish(result.o), ptx::arithmetic_fence();

      if (last) break;
      if (!kScoresFirst) start_scores(scores);
    }
    if (kScoresFirst) discard_scores(scores);
    else ping_pong.release();
  }
};

extern "C" __global__ void __launch_bounds__(ATTENTION_THREADS, ATTENTION_BLOCKS)
    hopper_attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  ptx::allow_next_kernel();
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(4 * kConsumers);
  }
  if (threadIdx.x < 32) shared.bias_root[threadIdx.x] = ptx::pack_halves(kBiasRoot, kBiasRoot);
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
