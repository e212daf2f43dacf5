// The three passes on Hopper's wgmma, in two kernels. Each block has two consumer warpgroups.
//
// For dq, a block takes a tile of queries, and each warpgroup half of it. For dk and dv, it takes
// half a tile of keys: one warpgroup sums dV and hands P to the other, which sums dK. That saves
// working out P twice. L2 could not feed blocks with so few rows, so the two of a tile form a
// cluster, and share every load.
#include "backward/fallback.cuh"
#include "backward/judge.cuh"
#include "backward/output.cuh"
#include "backward/prepass.cuh"
#include "backward/producer.cuh"
#include "backward/weights.cuh"
#include "ptx/wgmma.cuh"

static_assert(kTileTokens == 128 && kRowTiles == 1, "a tile is the rows of two warpgroups");
static_assert(ATTENTION_THREADS == 3 * 128, "one warpgroup more for the producers");
constexpr int kConsumerRegisters = 240, kProducerRegisters = 24;

struct Common {
  u32 bias_root[32];  // for wgmma_fill; first, as memcheck takes its operands for 4 KiB long
};

struct SharedForQueries : Common {
  Stream<Pass::dq> dq;
};

// P on its way from the warpgroup of dv to that of dk, each thread's to its counterpart. A buffer
// is free again two tiles later, since the warpgroups take turns.
struct Handover {
  static constexpr int kPieces = kScores / 8, kFirstBarrier = 3;
  uint4 pieces[2][kPieces][128];

  DEVICE void give(const WeightPairs& p, u32 buffer) {
    UNROLL
    for (int i = 0; i < kPieces; ++i)
      pieces[buffer][i][threadIdx.x % 128] = reinterpret_cast<const uint4*>(p.pairs)[i];
    ptx::barrier_arrive(kFirstBarrier + buffer, 256);
  }
  DEVICE void take(WeightPairs& p, u32 buffer) const {
    ptx::barrier_sync(kFirstBarrier + buffer, 256);
    UNROLL
    for (int i = 0; i < kPieces; ++i)
      reinterpret_cast<uint4*>(p.pairs)[i] = pieces[buffer][i][threadIdx.x % 128];
  }
};

struct SharedForKeys : Common {
  Stream<Pass::dv> dv;
  Stream<Pass::dk> dk;
  Handover handover;
};

// A compiler barrier. Without it, the assembler moves waits ahead of the work that should hide
// them.
template <int N>
DEVICE void finish(u32 (&words)[N]) {
  ptx::pin(words);
  ptx::arithmetic_fence();
}

template <Pass kPass, class Shared>
struct Consumer {
  const BackwardParams& p;
  Shared& common;
  Stream<kPass>& stream;
  const int index;
  const int own_row = ptx::opaque(row() + row_in_fragment(0));  // the first of this thread's two
  Ring<Stream<kPass>::kSlots> ring = {};
  u32 buffer = 0;  // of the present tile's terms
  GradientSum<kPass> sum = {};

  // This warp's first row in the tile.
  static DEVICE int row() {
    const int warp = ptx::opaque(threadIdx.x) / 32;
    return 16 * (kPass == Pass::dq ? warp - 4 : warp % 4 + 4 * own_half());
  }

  // Returns the slot of the next operand, once that has arrived.
  DEVICE u32 take() {
    const u32 slot = ring.stage;
    stream.full[slot].wait(ring.parity);
    ring.advance();
    return slot;
  }

  // Ping-pong: a turn lasts from the last product of a tile until the next one's first is started.
  DEVICE void acquire_turn() const { ptx::barrier_sync(1 + ptx::opaque(index), 256); }
  DEVICE void release_turn() const { ptx::barrier_arrive(2 - ptx::opaque(index), 256); }

  // The main loop.
  DEVICE void run() {
    if (index == 1) release_turn();
    stream.rows_full.wait(0);
    acquire_turn();
    for (u32 slot = take(); stream.info[buffer].column.exists(); slot = take(), buffer ^= 1) {
      Probabilities weights;
      if constexpr (kPass == Pass::dq) weights = weights_for_dq(slot);
      if constexpr (kPass == Pass::dv) weights = weights_for_dv(slot);
      if constexpr (kPass == Pass::dk) weights = weights_for_dk(slot);
      finish(weights.words);
      const u32 transposed = take();
      acquire_turn();
      add_product(weights, transposed);
    }
    release_turn();
    if (index == 0) acquire_turn();  // the last one
    separate_chunks();
    store_gradient(p, stream.block, stream.block.first_tile, row(), sum);
  }

  DEVICE Probabilities weights_for_dq(u32 slot) {
    Logits<kPass> logits(stream.terms[buffer], stream.info[buffer]);
    start_product(logits.x, 0, slot);
    release_turn();
    const u32 dp_slot = take();
    const RowTerms terms = wait_for_logits(logits, slot);
    // At head_dim 256, dP has to wait for the registers of the scores.
    constexpr bool kOverlap = kDim < 256;
    Scores dp;
    if (kOverlap) start_product(dp, 1, dp_slot);
    ScoreGradients<kPass> ds = {{logits, terms}};
    finish(ds.pairs);
    if (!kOverlap) start_product(dp, 1, dp_slot);
    return differentiate(ds, dp, dp_slot);
  }

  DEVICE Probabilities weights_for_dv(u32 slot) {
    Logits<kPass> logits(stream.terms[buffer], stream.info[buffer]);
    start_product(logits.x, 0, slot);
    release_turn();
    WeightPairs pairs(logits, wait_for_logits(logits, slot));
    common.handover.give(pairs, buffer);
    const Probabilities weights = pairs.quantize_p(logits.columns);
    sum.check_max(weights);
    return weights;
  }

  DEVICE Probabilities weights_for_dk(u32 slot) {
    Scores dp;
    start_product(dp, 0, slot);
    release_turn();
    ScoreGradients<kPass> ds;
    common.handover.take(ds, buffer);
    return differentiate(ds, dp, slot);
  }

  DEVICE RowTerms wait_for_logits(Logits<kPass>& logits, u32 slot) {
    const RowTerms terms(stream.row_terms, own_row);
    ptx::wgmma_wait<0>(logits.x);
    stream.release(slot);
    logits.mask(p.qk, stream.block, stream.block.first_tile, row(), terms);
    return terms;
  }

  // From P to quantized dS, once dP has arrived.
  DEVICE Probabilities differentiate(ScoreGradients<kPass>& ds, Scores& dp, u32 slot) {
    const DpTerms terms(stream.row_terms, ptx::opaque(own_row));
    ptx::wgmma_wait<0>(dp);
    stream.release(slot);
    ds.differentiate(dp, terms, stream.terms[buffer]);
    return ds.quantize(sum.offsets);
  }

  // The scores or dP, added to kScoreBias.
  DEVICE void start_product(Scores& product, int operand, u32 slot) {
    using Descriptor = ptx::Descriptor<KTile::kWidth>;
    const Descriptor a(ptx::address_in_block(&stream.rows[operand][kPass == Pass::dq ? index : 0]));
    const Descriptor b(ptx::address_in_block(&stream.slots[slot]));
    ptx::wgmma_begin();
    ptx::wgmma_fill(product, ptx::address_in_block(common.bias_root));
    UNROLL
    for (int step = 0; step < kQkSteps; ++step)
      ptx::wgmma_shared<Format::int8, true>(product, a.plus(HalfTile::unswizzled(0, 32 * step)),
                                            b.plus(KTile::unswizzled(0, 32 * step)));
    ptx::wgmma_commit();
  }

  // The weights times the transposed operand, a chunk of 64 channels at a time, with two in flight.
  // Signed products need a bias. To save filling it in again, chunks 2 and 3 add to 0 and 1.
  DEVICE void add_product(const Probabilities& weights, u32 slot) {
    constexpr int kChunks = kDim / 64;
    const ptx::Descriptor<VTile::kWidth> b(ptx::address_in_block(&stream.slots[slot]));
    u32 products[2][32];
    auto start = [&](int chunk) {
      using Sums = GradientSum<kPass>;
      auto& product = products[chunk % 2];
      auto operand = [&](int step) { return b.plus(VTile::unswizzled(64 * chunk, 32 * step)); };
      ptx::wgmma_begin();
      if (Sums::kSigned && chunk < 2)
        ptx::wgmma_fill(product, ptx::address_in_block(common.bias_root));
      ptx::wgmma_registers<Sums::kFormat, Sums::kSigned>(product, weights.words, operand(0));
      UNROLL
      for (int step = 1; step < kPvSteps; ++step)
        ptx::wgmma_registers<Sums::kFormat, true>(product, weights.words + 4 * step, operand(step));
      ptx::wgmma_commit();
    };

    UNROLL
    for (int chunk = 0; chunk < 2 && chunk < kChunks; ++chunk) start(chunk);
    sum.begin_tile(weights);
    ptx::arithmetic_fence();  // that was to fill the wait for the first product
    UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      auto& product = products[chunk % 2];
      if (chunk + 1 < kChunks) ptx::wgmma_wait<1>(product);
      else ptx::wgmma_wait<0>(product), stream.release(slot);
      sum.accumulate(64 * chunk, product);
      if (chunk + 1 < kChunks) finish(reinterpret_cast<u32(&)[32]>(sum.o[32 * chunk]));
      if (chunk + 2 < kChunks) start(chunk + 2);
    }
  }
  // Takes the products of chunks 0 and 1 out of chunks 2 and 3, which add_product added them to.
  DEVICE void separate_chunks() {
    UNROLL
    for (int i = 64; kPass != Pass::dv && i < kDim / 2; ++i)
      sum.o[i] -= sum.o[i - 64] - sum.offsets[row_of(i)];
  }
};

template <class Shared>
DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= SHARED_BYTES, "backward_variants.py allots too little");
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < 32) shared.bias_root[threadIdx.x] = ptx::pack_halves(kBiasRoot, kBiasRoot);
  return shared;
}

// dk needs the terms that dq leaves for its queries. Each warp of dq counts itself as done, so that
// the second kernel can fill the first one's last wave. dv waits for that count too: it is what
// makes the pre-pass's writes visible to a kernel that has not waited for the previous one.
DEVICE int& warps_done(const Params& p, int b, int kv_head) {
  return p.runs_done(b * p.kv_heads + kv_head);
}
DEVICE void wait_for_dq(const Params& p, const RowBlock<Pass::dk>& block) {
  ptx::wait_for_sum(warps_done(p, block.b, block.kv_head), 8 * p.heads_per_kv_head * block.end);
}

extern "C" __global__ void __launch_bounds__(ATTENTION_THREADS, 1)
    dq_pass(const __grid_constant__ BackwardParams p) {
  auto& shared = shared_memory<SharedForQueries>();
  const auto& block = shared.dq.block;
  if (threadIdx.x == 0) shared.dq.init(p.qk);
  ptx::fence_async_proxy();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  __syncthreads();
  if (!block.exists()) return;

  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), warpgroup = warp / 4;
  if (warpgroup == 0) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) shared.dq.produce(p);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<Pass::dq, SharedForQueries>{p, shared, shared.dq, warpgroup - 1}.run();
    __syncwarp();
    if (lane_index() == 0) ptx::add_releasing(warps_done(p.qk, block.b, block.kv_head), 1);
  }
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(ATTENTION_THREADS, 1)
    dkv_pass(const __grid_constant__ BackwardParams p) {
  auto& shared = shared_memory<SharedForKeys>();
  if (threadIdx.x == 0) shared.dv.init(p.qk);
  if (threadIdx.x == 32) shared.dk.init(p.qk);
  ptx::fence_async_proxy();
  // So that the call has ended when this kernel has.
  if (blockIdx.x == gridDim.x - 1) ptx::wait_for_previous_kernel();
  ptx::cluster_sync();
  if (!shared.dv.block.exists()) return;

  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), warpgroup = warp / 4;
  if (warpgroup == 0) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp < 2) wait_for_dq(p.qk, shared.dk.block);
    if (warp == 0) shared.dv.produce(p);
    if (warp == 1) shared.dk.produce(p);
  } else if (warpgroup == 1) {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<Pass::dv, SharedForKeys>{p, shared, shared.dv, 0}.run();
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<Pass::dk, SharedForKeys>{p, shared, shared.dk, 1}.run();
  }
}
