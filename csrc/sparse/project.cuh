// Each key's features: where it lies along the few directions in which keys differ most.
#pragma once
#include "sparse/block.cuh"
#include "sparse/product.cuh"

constexpr int kSampleThreads = SAMPLE_THREADS, kProjectThreads = PROJECT_THREADS;

// A thread holds eight channels of some of the tokens.
template <class T, class HeadOf>
DEVICE void take_sample(const Head& head, HeadOf head_of, const Strides& strides, Sample& sample) {
  constexpr int kAtOnce = kSampleThreads / kOctets, kOwn = kSamples / kAtOnce;
  __shared__ alignas(16) float sums[kSampleThreads / 32][kDim];
  const int channel = threadIdx.x % kOctets * 8;
  auto slot = [&](int j) { return threadIdx.x / kOctets + j * kAtOnce; };
  const Part part = head.parts()[1];
  int token[kOwn];
  Octet<T> x[kOwn];
  UNROLL
  for (int j = 0; j < kOwn; ++j)
    token[j] = part.end > part.start ? head.order()[spaced(part, slot(j), kSamples)] : -1;
  UNROLL
  for (int j = 0; j < kOwn; ++j)
    x[j] = head.load(head_of(slot(j) % head.p.heads_per_kv_head), strides, token[j], channel);
  // Each pass converts anew, since the registers would not hold floats.
  auto for_each_token = [&](auto visit) {
    UNROLL
    for (int j = 0; j < kOwn; ++j) {
      UNROLL
      for (u32& word : x[j].words) ptx::pin(word);
      visit(j, x[j]);
    }
  };

  static_assert(kOwn <= kOctets, "of the lanes that share tokens, lane j keeps token j's size");
  float size_log2 = infinity();
  for_each_token([&](int j, const Octet<T>& x) {
    float size = 0;
    UNROLL
    for (int i = 0; i < 8; ++i) size = ptx::max_nan(size, fabsf(x[i]));
    size = across_lanes<MaxNan, kOctets>(size);
    if (threadIdx.x % kOctets == j) size_log2 = ptx::log2(size);
  });
  const bool finite = fabsf(size_log2) < infinity();
  const float sizes = across_block<Sum>(finite ? size_log2 : 0);
  const float typical = fminf(fmaxf(sizes / fmaxf(across_block<Sum>(finite), 1), -100), 100);
  const float shrink = ptx::exp2(-typical);  // so that no square overflows
  const bool usual = size_log2 <= typical + kOutlierLog2;
  const float count = fmaxf(across_block<Sum>(usual), 1);
  const u32 kept = __ballot_sync(kWholeWarp, usual) >> (lane_index() / kOctets * kOctets);

  float mean[8] = {};
  for_each_token([&](int j, const Octet<T>& x) {
    UNROLL
    for (int i = 0; i < 8; ++i)
      if (kept >> j & 1) mean[i] += x[i] * shrink;
  });
  UNROLL
  for (float& own : mean) own = across_lanes<Sum, 32, kOctets>(own);
  if (lane_index() < kOctets) store_floats(sums[warp_index()] + channel, mean);
  __syncthreads();
  if (threadIdx.x < kDim) {
    float total = 0;
    for (const auto& of_warp : sums) total += of_warp[threadIdx.x];
    sums[0][threadIdx.x] = total / count;
  }
  __syncthreads();
  load_floats(mean, sums[0] + channel);
  auto centred = [&](const Octet<T>& x, int i) { return x[i] * shrink - mean[i]; };

  float squares = 0;
  for_each_token([&](int j, const Octet<T>& x) {
    UNROLL
    for (int i = 0; i < 8; ++i)
      if (kept >> j & 1) squares += centred(x, i) * centred(x, i);
  });
  const float spread = fmaxf(sqrtf(across_block<Sum>(squares) / count), 0x1p-16f);
  const float inverse = 1 / spread;
  for_each_token([&](int j, const Octet<T>& x) {
    const Halves scaled = to_halves([&](int i) { return centred(x, i) * inverse; });
    store_halves(sample.tokens[slot(j)] + channel, kept >> j & 1 ? scaled : Halves{});
  });
  if (threadIdx.x < kDim) sample.offset[threadIdx.x] = -sums[0][threadIdx.x] * inverse;
  if (threadIdx.x == 0) sample.spread = spread / shrink;
}

// A block for Q and one for K.
extern "C" __global__ void __launch_bounds__(kSampleThreads)
    sample(const __grid_constant__ SelectionArguments p) {
  const Head head(p);
  if (head.block == 0)
    take_sample<QType>(
        head, [&](int member) { return head.q(member); }, p.q_strides, head.queries());
  else take_sample<KType>(head, [&](int) { return head.k(); }, p.k_strides, head.keys());
}

// A vector for each direction, over the sample's tokens or over the channels.
struct alignas(16) Vectors {
  // Vectors start at this length and no product lengthens one, so none overflows.
  static constexpr float kLength = 0x1p14f;
  float16 of[kDirections][kSamples + kRowPadding];

  DEVICE void get(Vector& x) const {
    UNROLL
    for (int i = 0; i < kDirections; ++i) x[i] = ptx::to_float(of[i][threadIdx.x]);
  }
  DEVICE void set(int i, float of_unit_vector) {
    of[i][threadIdx.x].bits = ptx::pack2<float16>(of_unit_vector * kLength, 0);
  }
};

constexpr float kSampleNorm = 16;  // of all its tokens together, at most
static_assert(kSampleNorm * kSampleNorm == kSamples && kDim <= kSamples);

// to = sample * from / kSampleNorm, or with the sample transposed.
template <bool kTransposed>
DEVICE void multiply(Vectors& to, const Sample& sample, const Vectors& from) {
  constexpr int kRows = kTransposed ? kDim : kSamples, kDepth = kTransposed ? kSamples : kDim;
  Product<kDirections / 8> product;
  const int row = 32 * warp_index() + product.row(0);
  if (row < kRows) {
    Halves rows[kDepth / 32][4];
    UNROLL
    for (int i = 0; i < kDepth / 8; ++i) {
      const int step = i / 4, r = i % 4, own = 32 * step + product.depth();
      auto pair = [&](int j) {
        const uint2 a = *reinterpret_cast<const uint2*>(sample.tokens[own + j] + row);
        const uint2 b = *reinterpret_cast<const uint2*>(sample.tokens[own + j + 1] + row);
        return __byte_perm(r < 2 ? a.x : a.y, r < 2 ? b.x : b.y, r % 2 ? 0x7632 : 0x5410);
      };
      if constexpr (kTransposed) rows[step][r] = make_uint4(pair(0), pair(2), pair(4), pair(6));
      else rows[step][r] = load_halves(sample.tokens[row + r] + own);
    }
    ptx::schedule_fence();  // all loads are in flight together
    UNROLL
    for (int step = 0; step < kDepth / 32; ++step)
      product.add(rows[step], [&](int column) { return from.of[column] + 32 * step; });
    UNROLL
    for (int i = 0; i < kDirections / 4; ++i) {
      auto at = [&](int r) { return product.at(r, i / 2, i % 2) / kSampleNorm; };
      *reinterpret_cast<uint2*>(to.of[product.column(i / 2, i % 2)] + row) =
          make_uint2(ptx::pack2<float16>(at(0), at(1)), ptx::pack2<float16>(at(2), at(3)));
    }
  }
  __syncthreads();
}

// Gram-Schmidt. A thread has one element of each vector. They move up by one in each step, so that
// the loop stays rolled: code that runs only once is fetched from memory as it goes.
DEVICE void orthonormalize(Vectors& vectors) {
  Vector x, dots;
  vectors.get(x);
  ROLLED
  for (int i = 0; i < kDirections; ++i) {
    UNROLL
    for (int j = 0; j < kDirections; ++j) dots[j] = x[0] * x[j];
    sum_across_block(dots);
    const float inverse = rsqrtf(fmaxf(dots[0], 1e-24f)), unit = x[0] * inverse;
    vectors.set(i, unit);
    UNROLL
    for (int j = 1; j < kDirections; ++j) x[j - 1] = x[j] - unit * (dots[j] * inverse);
  }
}

// A block for each KV head, with a thread for each sampled token.
extern "C" __global__ void __launch_bounds__(kSamples, 1)
    find_directions(const __grid_constant__ SelectionArguments p) {
  __shared__ Vectors by_token, by_channel;
  const Head head(p);
  const Sample &q = head.queries(), &k = head.keys();
  const int own = threadIdx.x;
  for (int i = 0; i < kDirections; ++i) by_token.set(i, own == i * (kSamples / kDirections));
  // A round goes from a mix of queries to one of keys, and back.
  ROLLED
  for (int half = 0; half <= 2 * kDirectionRounds; ++half) {
    __syncthreads();
    multiply<true>(by_channel, half % 2 ? k : q, by_token);
    multiply<false>(by_token, half % 2 ? q : k, by_channel);
    if (half % 2) orthonormalize(by_token);
  }

  Vector x;
  by_token.get(x);
  UNROLL
  for (int i = 0; i < kDirections; ++i) x[i] *= x[i];
  sum_across_block(x);
  float leading = 1e-24f;
  UNROLL
  for (int i = 0; i < kDirections; ++i) leading = fmaxf(leading, x[i]);

  Directions& found = head.directions();
  if (own == 0) found.feature_scale = kFeatureRms * rsqrtf(leading);
  if (own >= kDim) return;
  UNROLL
  for (int i = 0; i < kDirections; ++i) found.rows[i][own] = by_channel.of[i][own];
  const float mean_query = -q.offset[own] * q.spread;
  found.rows[kDirections][own].bits =
      ptx::pack2<float16>(mean_query * (p.scale_log2 * k.spread), 0);
}

// A thread for each token.
extern "C" __global__ void __launch_bounds__(kProjectThreads)
    project(const __grid_constant__ SelectionArguments p) {
  const Head head(p);
  const Directions& directions = head.directions();
  Product<kDirections / 8 + 1> product;
  const int first = head.block * kProjectThreads + 32 * warp_index() + product.row(0);
  int token[4];
  UNROLL
  for (int r = 0; r < 4; ++r)
    token[r] = first + r >= p.tokens || head.masked(first + r) ? -1 : first + r;

  // Steps whose loads are in flight.
  constexpr int kBatch = kAligned && sizeof(KType) == 2 && kDim > 64 ? 4 : 2;
  const float inverse = 1 / head.keys().spread;
  ROLLED
  for (int batch = 0; batch < kDim; batch += 32 * kBatch) {
    Octet<KType> k[kBatch][4];
    UNROLL
    for (int i = 0; i < 4 * kBatch; ++i) {
      const int channel = batch + i % kBatch * 32 + product.depth();
      k[i % kBatch][i / kBatch] = head.load(head.k(), p.k_strides, token[i / kBatch], channel);
    }
    UNROLL
    for (int step = 0; step < kBatch; ++step) {
      const int depth = batch + 32 * step;
      float offset[8];
      load_floats(offset, head.keys().offset + depth + product.depth());
      Halves rows[4];
      UNROLL
      for (int r = 0; r < 4; ++r)
        rows[r] = to_halves([&](int i) { return fmaf(k[step][r][i], inverse, offset[i]); });
      product.add(rows, [&](int i) { return directions.rows[min(i, kDirections)] + depth; });
    }
  }

  const float scale = directions.feature_scale;
  UNROLL
  for (int r = 0; r < 4; ++r) {
    if (first + r >= p.tokens) break;
    auto feature = [&](int i) { return product.at(r, i / 2, i % 2) * scale; };
    reinterpret_cast<u32*>(head.features() + first + r)[lane_index() % 4] =
        ptx::pack4<Format::int8>(feature(0), feature(1), feature(2), feature(3));
    if (lane_index() % 4 == 0)
      head.logits()[first + r] = token[r] < 0 ? -infinity() : product.at(r, kDirections / 8, 0);
  }
}
