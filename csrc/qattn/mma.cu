// Attention on mma.sync, for every architecture from Turing on. A block takes one work tile.
#include "fused/prepass.cuh"
#include "qattn/gather.cuh"
#include "qattn/linear.cuh"
#include "qattn/operands.cuh"
#include "qattn/output.cuh"

static_assert(kWarpQ == 16 || kWarpQ == 32, "a warp takes one or two fragments of 16 rows");
static_assert(kThreads == 32 * kCtaQ / kWarpQ, "a warp for each kWarpQ rows");
constexpr bool kQInRegisters = Q_IN_REGISTERS;
// The next tile's addresses are worked out during Q times K, unless its scores take all registers.
// Turing's copies pass through registers, which a mask leaves no room for at head_dim 128.
// Nor has sm120's code room there for the linear softmax beside gathering.
constexpr bool kShortOfRegisters =
    kDim == 128 && (TURING ? kHidesKeys : __CUDA_ARCH__ >= 1200 && kPooled && kLinear);
constexpr bool kFetchAmongProducts = kFragments * kScores < 128 && !kShortOfRegisters;
// The softmax's set-up hides behind Q times K too. Two fragments leave it no registers there, and
// under ping-pong the first half has the scales only after the tile's second barrier.
constexpr bool kSetUpAhead = kFragments == 1 && !PING_PONG;
// At head_dim 128, two fragments have no registers for a tile's sums after its softmax either.
constexpr bool kAddsSumsEarly = kFragments == 2 && kDim == 128;

// Ping-pong, for a block that has an SM to itself: the second half of its warps runs half a tile
// behind the first, so that each half's softmax hides behind the other's Q times K. A tile then has
// two barriers. The first half fetches K, and the second V and the scales, each just as its buffer
// comes free.
constexpr bool kPingPong = PING_PONG;
static_assert(!kPingPong || kStages == 2, "the halves alternate between two stages");
DEVICE bool runs_behind() { return kPingPong && threadIdx.x >= kThreads / 2; }
DEVICE void sync_block() {
  if (kPingPong) ptx::barrier_sync_anywhere(0, kThreads);
  else ptx::barrier_sync(0, kThreads);
}

struct Stage {
  Tile tile;
  TileScales scales;
};

// Q lies behind the stages. Where it moves on to registers, it borrows the last stage instead.
constexpr int kQAt = (kStages - kQInRegisters) * sizeof(Stage);
static_assert(kStages * sizeof(Stage) <= SHARED_BYTES && kQAt + sizeof(QTile) <= SHARED_BYTES,
              "variants.py allots too little shared memory");

struct Queries {
  u32 held[kFragments][kQkSteps][4];

  DEVICE Queries(const QTile& q, int row) {
    const Operands<QTile, true> image(q, row);
    UNROLL
    for (int f = 0; f < kFragments; ++f) UNROLL
    for (int step = 0; step < kQkSteps; ++step)
      if (kQInRegisters) image.load(held[f][step], 16 * f, step);
  }

  DEVICE void multiply(u32 (&scores)[kFragments][kScores], const QTile& q, int row,
                       const KTile& k) {
    const Operands<QTile, true> image(q, row);
    const Operands<KTile, false> keys(k);
    UNROLL
    for (int step = 0; step < kQkSteps; ++step) {
      UNROLL
      for (int f = 0; f < kFragments; ++f)
        if (!kQInRegisters) image.load(held[f][step], 16 * f, step);
      UNROLL
      for (int key = 0; key < kCtaK; key += 16) {
        u32 b[4];
        keys.load(b, key, step);
        UNROLL
        for (int f = 0; f < kFragments; ++f) {
          ptx::mma<kQkFormat, false>(scores[f] + key / 2, held[f][step], b);
          ptx::mma<kQkFormat, false>(scores[f] + key / 2 + 4, held[f][step], b + 2);
        }
      }
    }
  }
};

DEVICE void add_values(Accumulator (&results)[kFragments],
                       const Probabilities (&probabilities)[kFragments], const VTile& v) {
  const Operands<VTile, false> values(v);
  constexpr int kChunk = kFragments == 2 && kPvBytes == 2 ? 16 : 32;  // as registers allow
  // A fence is faster than ending the basic block, but keeps only these variants from spilling.
  constexpr bool kFenceSuffices =
      kFragments == 2 && kIntegerPv && !kHidesKeys && !kLinear && __CUDA_ARCH__ < 1200;
  UNROLL
  for (int first = 0; first < kDim; first += kChunk) {
    u32 products[kFragments][product_words(kChunk)] = {};
    UNROLL
    for (int step = 0; step < kPvSteps; ++step) {
      UNROLL
      for (int channel = 0; channel < kChunk; channel += 16) {
        u32 b[4];
        values.load(b, first + channel, step);
        UNROLL
        for (int f = 0; f < kFragments; ++f) {
          const u32* a = probabilities[f].words + 4 * step;
          ptx::mma<kPvFormat, kHalfProduct>(products[f] + product_words(channel), a, b);
          ptx::mma<kPvFormat, kHalfProduct>(products[f] + product_words(channel + 8), a, b + 2);
        }
      }
    }
    UNROLL
    for (int f = 0; f < kFragments; ++f) results[f].accumulate(first, products[f]);
    // The later chunks' loads must not start so early that they spill.
    if (kDim == 64 || first + kChunk == kDim) continue;
    if (kFenceSuffices) ptx::schedule_fence();
    else if ((first + kChunk) % 64 == 0) ptx::end_block(values.base);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, ATTENTION_BLOCKS)
    mma_attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) u8 memory[];
  Stage* const stages = reinterpret_cast<Stage*>(memory);
  QTile& q = *reinterpret_cast<QTile*>(memory + kQAt);
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();

  auto row = [&](int f) { return int(ptx::opaque(threadIdx.x) / 32) * kWarpQ + 16 * f; };
  const WorkTile own(p, blockIdx.x);
  if (!own.rows.exist()) return;
  // The main loop has no registers for these; with one fragment a warp, for a part of the range.
  __shared__ WorkTile work;
  __shared__ TileRange kept_range;
  if (threadIdx.x == 0) work = own, kept_range = {p, own};

  float q_scales[kFragments][2], q_norm = 0;
  UNROLL
  for (int f = 0; f < kFragments; ++f) {
    start_lse(p, own.rows, row(f));
    QueryRows rows(p, own.rows, row(f));
    rows.quantize(own.rows.channels(p).q, p.scale, q, row(f), q_scales[f]);
    q_norm = ptx::max_nan(q_norm, rows.norm);
  }
  // A norm that is the same in all lanes can stay in a uniform register.
  if (kLinear) q_norm = __uint_as_float(ptx::warp_max(__float_as_uint(q_norm)));
  __syncthreads();
  Queries queries(q, row(0));

  const TileRange own_range(p, own), &range = kFragments > 1 ? kept_range : own_range;
  int tile = range.skip_empty(range.begin), ahead = tile;
  auto fetch = [&](int stage) {
    const bool exists = ahead < range.end, behind = runs_behind();
    const Tile& from = p.tile(kept_range.stored + ahead);
    Stage& to = stages[stage];
    if constexpr (kPooled) {
      const ListedTile listed = exists ? kept_range.list[ahead] : ListedTile{};
      auto copy_if = [&](bool own) {
        return [=](auto& to, auto& from) { start_copy(to, from, exists && own); };
      };
      UNROLL
      for (int g = 0; g < kGroups; ++g)
        gather_group(p, kept_range.stored, listed.groups[g], to.tile, to.scales, g,
                     copy_if(!behind), copy_if(behind == kPingPong));
    } else if (kPingPong) {
      // In parts of K's size, of which V is the second, or the second and third.
      start_copy((&to.tile.k)[behind], (&from.k)[behind], exists);
      if (kPvBytes == 2) start_copy((&to.tile.k)[2], (&from.k)[2], exists && behind);
    } else {
      start_copy(to.tile, from, exists);
    }
    if (!kPooled)
      start_copy(to.scales, p.scales(kept_range.stored + ahead), exists && behind == kPingPong);
    ptx::commit_copies();
    ahead = range.skip_empty(ahead + 1);
  };
  UNROLL
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);

  Accumulator results[kFragments];
  if (runs_behind()) sync_block();
  for (int stage = 0; tile < range.end; tile = range.skip_empty(tile + 1)) {
    ptx::wait_for_copies<kStages - 2>();
    sync_block();  // this stage has arrived, and every warp has left the one before
    if (!kHasMask) ahead = tile + kStages - 1;  // which then takes no register
    if (!kFetchAmongProducts) fetch(stage ? stage - 1 : kStages - 1);

    u32 scores[kFragments][kScores];
    UNROLL
    for (int i = 0; i < kFragments * kScores; ++i)
      scores[i / kScores][i % kScores] = __float_as_uint(kProductBias);
    auto multiply = [&] {
      queries.multiply(scores, q, row(0), stages[stage].tile.k);
      if (kFetchAmongProducts) fetch(stage ? stage - 1 : kStages - 1);
      if (kPingPong) sync_block();
    };

    if (!kSetUpAhead) multiply();
    const TilePlace place = range.place(tile, work.rows);
    const TileScales& scales = stages[stage].scales;
    const Softmax softmax[2] = {{scales, q_scales[0]}, {scales, q_scales[kFragments - 1]}};
    const PlainSoftmax plain[2] = {{softmax[0], q_norm, place}, {softmax[1], q_norm, place}};
    if (kSetUpAhead) multiply();

    Probabilities probabilities[kFragments];
    // One branch for both fragments, so that their instructions interleave.
    if (__builtin_expect(plain[0].applies & plain[1].applies, true)) {
      UNROLL
      for (int f = 0; f < kFragments; ++f) {
        probabilities[f] = plain[f](scores[f]);
        results[f].check_max(probabilities[f]);
      }
      UNROLL
      for (int f = 0; kAddsSumsEarly && f < kFragments; ++f) results[f].add_sums(probabilities[f]);
    } else {
      UNROLL
      for (int f = 0; f < kFragments; ++f) {
        const TileMask mask(p, work.rows, row(f), place);
        add_missing_bias(scores[f]);
        probabilities[f] =
            softmax[f].general(scores[f], mask, softmax[f].flags_of_warp(place), results[f].o);
        results[f].check_max(probabilities[f]);
        results[f].add_general(probabilities[f]);
      }
    }
    UNROLL
    for (int f = 0; f < kFragments; ++f) results[f].begin_tile(probabilities[f]);

    add_values(results, probabilities, stages[stage].tile.v);
    if (++stage == kStages) stage = 0;
  }
  if (kPingPong && !runs_behind()) sync_block();
  UNROLL
  for (int f = 0; f < kFragments; ++f)
    store_result(p, WorkTile(work), work.rows.channels(p).v, row(f), results[f]);
}
