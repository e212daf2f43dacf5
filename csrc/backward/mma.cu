// The three passes on mma.sync. A block takes kRowTiles tiles of rows, and a warp 16 rows. The
// columns' operands pass through a ring of slots one at a time, since the rows' own take two thirds
// of an RTX card's shared memory at head_dim 256.
#include "backward/fallback.cuh"
#include "backward/judge.cuh"
#include "backward/output.cuh"
#include "backward/prepass.cuh"
#include "backward/weights.cuh"
#include "qattn/operands.cuh"

constexpr int kTileWarps = kTileTokens / 16;
static_assert(kThreads == 32 * kTileWarps * kRowTiles, "a warp for each 16 rows");

template <Pass kPass>
constexpr int kSlots = kStages + (kPass == Pass::dv);  // whose rows leave room for one more

template <Pass kPass>
struct Shared {
  using Block = RowBlock<kPass>;
  // A tile's terms lie by the slot of its first operand, and outlast it, since the next tile starts
  // in another.
  static_assert(kSlots<kPass> % Block::kOperands != 0, "terms would be overwritten while in use");

  KTile rows[Block::kOperands - 1][kRowTiles], slots[kSlots<kPass>];
  TileTerms terms[kSlots<kPass>];
  TileInfo info[kSlots<kPass>][kRowTiles];
  Block block;  // here because the main loop has no registers for it
};

// Which of the block's tiles of rows this warp works on.
DEVICE int own_tile() { return threadIdx.x / (32 * kTileWarps) % kRowTiles; }

// The scores or dP of a warp's rows, added to kScoreBias.
DEVICE void multiply(Scores& product, const KTile& rows, int row, const KTile& columns) {
  const Operands<KTile, true> first(rows, row);
  const Operands<KTile, false> second(columns);
  UNROLL
  for (int i = 0; i < kScores; ++i) product[i] = __float_as_uint(kScoreBias);
  UNROLL
  for (int step = 0; step < kQkSteps; ++step) {
    u32 a[4], b[4];
    first.load(a, 0, step);
    UNROLL
    for (int column = 0; column < kTileTokens; column += 16) {
      second.load(b, column, step);
      ptx::mma<Format::int8, false>(product + column / 2, a, b);
      ptx::mma<Format::int8, false>(product + column / 2 + 4, a, b + 2);
    }
  }
}

// The weights times the transposed operand.
template <Pass kPass>
DEVICE void add_product(GradientSum<kPass>& sum, const Probabilities& weights, const KTile& slot) {
  constexpr Format kFormat = GradientSum<kPass>::kFormat;
  constexpr float kBias = kFormat == Format::int8 ? kScoreBias : 0;
  sum.begin_tile(weights);
  const Operands<VTile, false> operand(reinterpret_cast<const VTile&>(slot));
  UNROLL
  for (int first = 0; first < kDim; first += 32) {
    u32 product[16];
    UNROLL
    for (int i = 0; i < 16; ++i) product[i] = __float_as_uint(kBias);
    UNROLL
    for (int step = 0; step < kPvSteps; ++step) {
      UNROLL
      for (int channel = 0; channel < 32; channel += 16) {
        u32 b[4];
        operand.load(b, first + channel, step);
        ptx::mma<kFormat, false>(product + channel / 2, weights.words + 4 * step, b);
        ptx::mma<kFormat, false>(product + channel / 2 + 4, weights.words + 4 * step, b + 2);
      }
    }
    sum.accumulate(first, product);
    if (first % 64) ptx::end_block(operand.base);
  }
}

// Copies the columns' operands, kSlots - 1 ahead of their use.
template <Pass kPass>
struct Stream {
  using Block = RowBlock<kPass>;
  const BackwardParams& p;
  Shared<kPass>& shared;
  Column ahead;
  Ring<kSlots<kPass>> ring = {};

  DEVICE void fetch(int operand, u32 slot) {
    const Block& block = shared.block;
    if (operand == 0 && threadIdx.x % (32 * kTileWarps) == 0)
      shared.info[slot][own_tile()] = block.info(p.qk, own_tile(), ahead);
    if (ahead.exists()) {
      const Side columns = block.columns(p, ahead);
      start_copy(shared.slots[slot], Block::operand(columns, operand));
      if (operand == 0) start_copy(shared.terms[slot], columns.terms);
      if (operand == Block::kOperands - 1) ahead = block.next(p, ahead);
    }
    ptx::commit_copies();
  }
  DEVICE void start() {
    UNROLL
    for (int slot = 0; slot < kSlots<kPass> - 1; ++slot) fetch(slot % Block::kOperands, slot);
  }
  // Returns the slot of this operand of the present tile, once that has arrived.
  DEVICE u32 take(int operand) {
    const u32 slot = ring.stage;
    ptx::wait_for_copies<kSlots<kPass> - 2>();
    ptx::barrier_sync(0, kThreads);  // and every warp has left the slot before
    fetch((operand + kSlots<kPass> - 1) % Block::kOperands, slot ? slot - 1 : kSlots<kPass> - 1);
    ring.advance();
    return slot;
  }
};

template <Pass kPass>
DEVICE void run_pass(const BackwardParams& p) {
  using Block = RowBlock<kPass>;
  static_assert(sizeof(Shared<kPass>) <= SHARED_BYTES, "backward_variants.py allots too little");
  extern __shared__ __align__(128) u8 memory[];
  auto& shared = *reinterpret_cast<Shared<kPass>*>(memory);
  const Block& block = shared.block;
  if (threadIdx.x == 0) shared.block = {p.qk, blockIdx.x};
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  __syncthreads();
  if (!block.exists()) return;

  UNROLL
  for (int tile = 0; tile < kRowTiles; ++tile) {
    const Side rows = block.rows(p, block.first_tile + tile);
    UNROLL
    for (int i = 0; i < Block::kOperands - 1; ++i)
      start_copy(shared.rows[i][tile], Block::operand(rows, i));
  }
  const int own = own_tile(), tile = block.first_tile + own;
  const int row = threadIdx.x / 32 % kTileWarps * 16;
  Stream<kPass> stream = {p, shared, block.first(p)};
  stream.start();
  const TileTerms& row_terms = block.rows(p, tile).terms;
  const RowTerms log_p_terms(row_terms, row + row_in_fragment(0));
  const DpTerms dp_terms(row_terms, row + row_in_fragment(0));

  GradientSum<kPass> sum;
  for (;;) {
    const u32 slot = stream.take(0);
    const TileInfo& info = shared.info[slot][own];
    if (!info.column.exists()) break;
    if (kRowTiles > 1 && info.empty) {
      UNROLL
      for (int operand = 1; operand < Block::kOperands; ++operand) stream.take(operand);
      continue;
    }
    Logits<kPass> logits(shared.terms[slot], info);
    multiply(logits.x, shared.rows[0][own], row, shared.slots[slot]);
    logits.mask(p.qk, block, tile, row, log_p_terms);
    Probabilities weights;
    if constexpr (kPass == Pass::dv) {
      weights = logits.quantize_p(log_p_terms);
      sum.check_max(weights);
    } else {
      Scores dp;
      multiply(dp, shared.rows[1][own], row, shared.slots[stream.take(1)]);
      ScoreGradients<kPass> ds = {{logits, log_p_terms}};  // here, to interleave with that product
      ds.differentiate(dp, dp_terms, logits.columns);
      weights = ds.quantize(sum.offsets);
    }
    add_product(sum, weights, shared.slots[stream.take(Block::kOperands - 1)]);
  }
  store_gradient(p, block, tile, row, sum);
}

#define PASS_KERNEL(pass)                                     \
  extern "C" __global__ void __launch_bounds__(kThreads, 1)   \
      pass##_pass(const __grid_constant__ BackwardParams p) { \
    run_pass<Pass::pass>(p);                                  \
  }
PASS_KERNEL(dq)
PASS_KERNEL(dk)
PASS_KERNEL(dv)
