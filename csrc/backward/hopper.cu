// The three passes on Hopper's wgmma. A block takes one tile of rows: a producer warp streams the
// columns' operands into a ring of slots, and each of two consumer warpgroups takes 64 rows.
#include "backward/output.cuh"
#include "backward/prepass.cuh"
#include "backward/weights.cuh"
#include "ptx/wgmma.cuh"

static_assert(kTileTokens == 128 && kRowTiles == 1, "two warpgroups of 64 rows");
constexpr int kConsumerWarps = 8, kThreads = ATTENTION_THREADS;
static_assert(kThreads == 32 * kConsumerWarps + 128, "one warpgroup more for the producer");
constexpr int kConsumerRegisters = 240, kProducerRegisters = 24;

template <Pass kPass>
struct Shared {
  using Block = RowBlock<kPass>;

  u32 bias_root[32];  // for wgmma_fill; first, as memcheck takes its operands for 4 KiB long
  ptx::MBarrier rows_full, full[Block::kSlots], empty[Block::kSlots];
  Block block;  // here because the main loop has no registers for it
  TileInfo info[Block::kSlots];

  alignas(1024) KTile rows[Block::kOperands - 1];  // the swizzle repeats every 1024 bytes
  KTile slots[Block::kSlots];
  TileTerms row_terms, terms[Block::kSlots];
};

template <Pass kPass>
DEVICE void produce(const BackwardParams& p, Shared<kPass>& shared) {
  using Block = RowBlock<kPass>;
  const Block& block = shared.block;
  if (ptx::elect_one()) {
    const Side rows = block.rows(p, block.first_tile);
    shared.rows_full.arrive_expecting(sizeof(shared.rows) + sizeof(TileTerms));
    ptx::bulk_copy(shared.row_terms, rows.terms, shared.rows_full);
    UNROLL
    for (int i = 0; i < Block::kOperands - 1; ++i)
      ptx::bulk_copy(shared.rows[i], Block::operand(rows, i), shared.rows_full);
  }

  Ring<Block::kSlots> ring;
  ROLLED
  for (Column column = block.first(p); column.exists(); column = block.next(p, column)) {
    UNROLL
    for (int i = 0; i < Block::kOperands; ++i, ring.advance()) {
      ptx::MBarrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      if (ptx::elect_one()) {
        const Side columns = block.columns(p, column);
        if (i == 0) shared.info[ring.stage] = block.info(p.qk, 0, column);
        full.arrive_expecting(sizeof(KTile) + (i == 0) * sizeof(TileTerms));
        if (i == 0) ptx::bulk_copy(shared.terms[ring.stage], columns.terms, full);
        ptx::bulk_copy(shared.slots[ring.stage], Block::operand(columns, i), full);
      }
    }
  }
  shared.empty[ring.stage].wait(ring.parity ^ 1);
  if (ptx::elect_one())
    shared.info[ring.stage].column.stored = -1, shared.full[ring.stage].arrive();
}

// The work on these ends here. The assembler would move waits ahead of what should hide them.
template <int N>
DEVICE void finish(u32 (&words)[N]) {
  ptx::pin(words);
  ptx::arithmetic_fence();
}

template <Pass kPass>
struct Consumer {
  const BackwardParams& p;
  Shared<kPass>& shared;
  const int index;
  const int own_row = ptx::opaque(row() + row_in_fragment(0));  // the first of this thread's two
  Ring<RowBlock<kPass>::kSlots> ring = {};
  GradientSum<kPass> sum = {};

  // This warp's first row in the tile.
  static DEVICE int row() { return int(ptx::opaque(threadIdx.x) / 32 - 4) * 16; }

  // Returns the slot of the next operand, once that has arrived.
  DEVICE u32 take() {
    const u32 slot = ring.stage;
    shared.full[slot].wait(ring.parity);
    ring.advance();
    return slot;
  }
  DEVICE void release(u32 slot) {
    __syncwarp();
    if (ptx::elect_one()) shared.empty[slot].arrive();
  }

  // Ping-pong: a turn lasts from the last product of a tile until the next scores are started.
  DEVICE void acquire_turn() const { ptx::barrier_sync(1 + ptx::opaque(index), 256); }
  DEVICE void release_turn() const { ptx::barrier_arrive(2 - ptx::opaque(index), 256); }

  // The main loop.
  DEVICE void run() {
    if (index == 1) release_turn();
    shared.rows_full.wait(0);
    acquire_turn();
    for (u32 slot = take(); shared.info[slot].column.exists(); slot = take()) {
      Probabilities weights = find_weights(slot);
      finish(weights.words);
      const u32 transposed = take();
      acquire_turn();
      add_product(weights, transposed);
    }
    release_turn();
    if (index == 0) acquire_turn();  // the last one
    separate_chunks();
    store_gradient(p, shared.block, shared.block.first_tile, row(), sum);
  }

  DEVICE Probabilities find_weights(u32 slot) {
    Logits<kPass> logits(shared.terms[slot], shared.info[slot]);
    start_product(logits.x, shared.rows[0], slot);
    release_turn();
    const u32 dp_slot = kPass == Pass::dv ? 0 : take();
    const RowTerms terms(shared.row_terms, own_row);
    ptx::wgmma_wait<0>(logits.x);
    release(slot);
    logits.mask(p.qk, shared.block, shared.block.first_tile, row(), terms);

    if constexpr (kPass == Pass::dv) {
      const Probabilities weights = logits.quantize_p(terms);
      sum.check_max(weights);
      return weights;
    } else {
      // At head_dim 256, dP has to wait for the registers of the scores.
      constexpr bool kOverlap = kDim < 256;
      Scores dp;
      if (kOverlap) start_product(dp, shared.rows[1], dp_slot);
      ScoreGradients<kPass> ds(logits, terms);
      finish(ds.pairs);
      if (!kOverlap) start_product(dp, shared.rows[1], dp_slot);
      const DpTerms dp_terms(shared.row_terms, ptx::opaque(own_row));
      ptx::wgmma_wait<0>(dp);
      release(dp_slot);
      ds.differentiate(dp, dp_terms, logits.columns);
      return ds.quantize(sum.offsets);
    }
  }

  // The scores or dP, added to kScoreBias.
  DEVICE void start_product(Scores& product, const KTile& rows, u32 slot) {
    using Descriptor = ptx::Descriptor<KTile::kWidth>;
    const Descriptor a(ptx::shared_address(&rows) + KTile::unswizzled(64, 0) * index);
    const Descriptor b(ptx::shared_address(&shared.slots[slot]));
    ptx::wgmma_begin();
    ptx::wgmma_fill(product, ptx::shared_address(shared.bias_root));
    UNROLL
    for (int step = 0; step < kQkSteps; ++step)
      ptx::wgmma_shared<Format::int8, true>(product, a.plus(KTile::unswizzled(0, 32 * step)),
                                            b.plus(KTile::unswizzled(0, 32 * step)));
    ptx::wgmma_commit();
  }

  // The weights times the transposed operand, a chunk of 64 channels at a time, with two in flight.
  // Signed products need a bias. To save filling it in again, chunks 2 and 3 add to 0 and 1.
  DEVICE void add_product(const Probabilities& weights, u32 slot) {
    constexpr int kChunks = kDim / 64;
    const ptx::Descriptor<VTile::kWidth> b(ptx::shared_address(&shared.slots[slot]));
    u32 products[2][32];
    auto start = [&](int chunk) {
      using Sums = GradientSum<kPass>;
      auto& product = products[chunk % 2];
      auto operand = [&](int step) { return b.plus(VTile::unswizzled(64 * chunk, 32 * step)); };
      ptx::wgmma_begin();
      if (Sums::kSigned && chunk < 2)
        ptx::wgmma_fill(product, ptx::shared_address(shared.bias_root));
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
      else ptx::wgmma_wait<0>(product), release(slot);
      sum.accumulate(64 * chunk, product);
      if (chunk + 1 < kChunks) finish(reinterpret_cast<u32(&)[32]>(sum.o[32 * chunk]));
      if (chunk + 2 < kChunks) start(chunk + 2);
    }
  }
  // Undoes that.
  DEVICE void separate_chunks() {
    UNROLL
    for (int i = 64; kPass != Pass::dv && i < kDim / 2; ++i)
      sum.o[i] -= sum.o[i - 64] - sum.offsets[row_of(i)];
  }
};

template <Pass kPass>
DEVICE void run_pass(const BackwardParams& p) {
  static_assert(sizeof(Shared<kPass>) <= SHARED_BYTES, "backward_variants.py allots too little");
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared = *reinterpret_cast<Shared<kPass>*>(memory);
  if (threadIdx.x == 0) shared.block = {p.qk, blockIdx.x}, shared.rows_full.init(1);
  if (threadIdx.x < RowBlock<kPass>::kSlots) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kConsumerWarps);
  }
  if (threadIdx.x < 32) shared.bias_root[threadIdx.x] = ptx::pack_halves(kBiasRoot, kBiasRoot);
  ptx::fence_async_proxy();
  wait_for_inputs(kPass);
  __syncthreads();
  if (!shared.block.exists()) return;

  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), warpgroup = warp / 4;
  if (warpgroup == 0) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) produce(p, shared);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<kPass>{p, shared, warpgroup - 1}.run();
  }
}

#include "backward/kernels.cuh"
