// Each key's features: where it lies along the few directions in which keys differ most. Queries
// with an order of their own get theirs in the same way, with the sides exchanged.
#pragma once
#include "sparse/block.cuh"
#include "sparse/product.cuh"

constexpr int kSampleThreads = SAMPLE_THREADS, kProjectThreads = PROJECT_THREADS;

// Q, K or V of a KV head.
struct Input {
  bool is_q;
  const void* start;
  Strides strides;
  Sample& sample;

  template <class T>
  DEVICE const T* head(int member) const {
    return static_cast<const T*>(start) + member * strides.head;
  }
};

// Calls visit(an element, the input) for Q, K or V. Where their types agree, that is compiled once.
template <class Visit>
DEVICE void with_input(const Head& head, int which, Visit visit) {
  const SelectionArguments& p = head.p;
  const Input input = which == 0   ? Input{true, head.q(0), p.q_strides, head.q_sample()}
                      : which == 1 ? Input{false, head.k(), p.k_strides, head.k_sample()}
                                   : Input{false, head.v(), p.v_strides, head.v_sample()};
  if (which == 0 || (kSame<QType, KType> && kSame<QType, VType>)) visit(QType{}, input);
  else if (which == 1) visit(KType{}, input);
  else visit(VType{}, input);
}

// A thread holds eight channels of some of the tokens.
template <class T>
DEVICE void take_sample(const Head& head, const Input& input) {
  const Side side = input.is_q ? head.queries() : head.keys();
  Sample& sample = input.sample;
  constexpr int kAtOnce = kSampleThreads / kOctets, kOwn = kSamples / kAtOnce;
  __shared__ alignas(16) float sums[kSampleThreads / 32][kDim], means[kDim];
  const int channel = threadIdx.x % kOctets * 8;
  auto slot = [&](int j) { return threadIdx.x / kOctets + j * kAtOnce; };
  const Part part = side.ordered();
  int token[kOwn];
  Octet<T> x[kOwn];
  UNROLL
  for (int j = 0; j < kOwn; ++j)
    token[j] = part.end > part.start ? side.order[spaced(part, slot(j), kSamples)] : -1;
  UNROLL
  for (int j = 0; j < kOwn; ++j)
    x[j] = head.load(input.head<T>(input.is_q ? slot(j) % head.p.heads_per_kv_head : 0),
                     input.strides, token[j], channel);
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

  // Thread c < kDim gets the mean over the kept tokens of a term of channel c.
  auto mean_of = [&](auto term) {
    float own[8] = {}, total = 0;
    for_each_token([&](int j, const Octet<T>& x) {
      UNROLL
      for (int i = 0; i < 8; ++i)
        if (kept >> j & 1) own[i] += term(x, i);
    });
    UNROLL
    for (float& sum : own) sum = across_lanes<Sum, 32, kOctets>(sum);
    if (lane_index() < kOctets) store_floats(sums[warp_index()] + channel, own);
    __syncthreads();
    if (threadIdx.x < kDim)
      for (const auto& of_warp : sums) total += of_warp[threadIdx.x];
    return total / count;
  };
  const float own_mean = mean_of([&](const Octet<T>& x, int i) { return x[i] * shrink; });
  if (threadIdx.x < kDim) means[threadIdx.x] = own_mean;
  __syncthreads();
  float mean[8];
  load_floats(mean, means + channel);
  auto centred = [&](const Octet<T>& x, int i) { return x[i] * shrink - mean[i]; };

  const float variance =
      mean_of([&](const Octet<T>& x, int i) { return centred(x, i) * centred(x, i); });
  const float spread = fmaxf(sqrtf(across_block<Sum>(variance)), 0x1p-16f), inverse = 1 / spread;
  for_each_token([&](int j, const Octet<T>& x) {
    const Halves scaled = to_halves([&](int i) { return centred(x, i) * inverse; });
    store_halves(sample.tokens[slot(j)] + channel, kept >> j & 1 ? scaled : Halves{});
    if (TURING) ptx::arithmetic_fence();  // Turing's conversions take many registers
  });
  if (threadIdx.x >= kDim) return;
  sample.offset[threadIdx.x] = -own_mean * inverse;
  sample.deviation[threadIdx.x] = fmaxf(sqrtf(variance) * inverse, 0x1p-12f);
  if (threadIdx.x == 0) sample.spread = spread / shrink;
}

// A block for Q and one for K, and under a budget one for V.
extern "C" __global__ void __launch_bounds__(kSampleThreads, 1)
    sample(const __grid_constant__ SelectionArguments p) {
  const Head head(p);
  with_input(head, head.block,
             [&](auto x, const Input& input) { take_sample<decltype(x)>(head, input); });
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

// A block for each side, with a thread for each sampled token.
extern "C" __global__ void __launch_bounds__(kSamples, 1)
    find_directions(const __grid_constant__ SelectionArguments p) {
  __shared__ Vectors by_token, by_channel;
  const Head head(p);
  // The sample of keys or of queries, or for the queries' side the other one.
  auto sample_of = [&](bool keys) -> const Sample& {
    return keys != bool(ptx::opaque(head.block)) ? head.k_sample() : head.q_sample();
  };
  const int own = threadIdx.x;
  for (int i = 0; i < kDirections; ++i) by_token.set(i, own == i * (kSamples / kDirections));
  // A round goes from a mix of queries to one of keys, and back.
  ROLLED
  for (int half = 0; half <= 2 * kDirectionRounds; ++half) {
    __syncthreads();
    multiply<true>(by_channel, sample_of(half % 2), by_token);
    multiply<false>(by_token, sample_of(half % 2 == 0), by_channel);
    if (half % 2) orthonormalize(by_token);
  }

  Vector x;
  by_token.get(x);
  UNROLL
  for (int i = 0; i < kDirections; ++i) x[i] *= x[i];
  sum_across_block(x);
  float leading = 1e-24f, total = 0;
  UNROLL
  for (int i = 0; i < kDirections; ++i) leading = fmaxf(leading, x[i]), total += x[i];

  const Sample &q = sample_of(false), &k = sample_of(true);
  Directions& found = *head.side(head.block).directions;
  if (own == 0) {
    const float scale = kFeatureRms * rsqrtf(leading);
    found.feature_scale = scale, found.variance = total * scale * scale;
    const float spreads = q.spread * k.spread * fabsf(p.scale_log2);
    found.unit_log2 = fminf(spreads / (scale * Vectors::kLength), 0x1p50f);
  }
  if (own >= kDim) return;
  UNROLL
  for (int i = 0; i < kDirections; ++i) found.rows[i][own] = by_channel.of[i][own];
  const float mean_query = -q.offset[own] * q.spread;
  found.rows[kDirections][own].bits =
      ptx::pack2<float16>(mean_query * (p.scale_log2 * k.spread), 0);
}

// A thread for each token, of block `block` of a side.
template <class T>
DEVICE void project_tokens(const Head& head, int block, const Input& input) {
  const Side side = head.side(input.is_q);
  const Sample& sample = input.sample;
  const Directions& directions = *side.directions;
  Product<kDirections / 8 + 1> product;
  const int first = block * kProjectThreads + 32 * warp_index() + product.row(0);
  int token[4];
  UNROLL
  for (int r = 0; r < 4; ++r)
    token[r] = first + r >= side.tokens || (!input.is_q && head.masked(first + r)) ? -1 : first + r;

  // Steps whose loads are in flight.
  constexpr int kBatch = kAligned && sizeof(T) == 2 && kDim > 64 ? 4 : 2;
  const float inverse = 1 / sample.spread;
  ROLLED
  for (int batch = 0; batch < kDim; batch += 32 * kBatch) {
    Octet<T> k[kBatch][4];
    UNROLL
    for (int i = 0; i < 4 * kBatch; ++i) {
      const int channel = batch + i % kBatch * 32 + product.depth();
      k[i % kBatch][i / kBatch] =
          head.load(input.head<T>(0), input.strides, token[i / kBatch], channel);
    }
    UNROLL
    for (int step = 0; step < kBatch; ++step) {
      const int depth = batch + 32 * step;
      float offset[8];
      load_floats(offset, sample.offset + depth + product.depth());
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
    if (first + r >= side.tokens) break;
    auto feature = [&](int i) { return product.at(r, i / 2, i % 2) * scale; };
    reinterpret_cast<u32*>(side.features + first + r)[lane_index() % 4] =
        ptx::pack4<Format::int8>(feature(0), feature(1), feature(2), feature(3));
    if (!input.is_q && lane_index() % 4 == 0)
      head.logits()[first + r] = token[r] < 0 ? -infinity() : product.at(r, kDirections / 8, 0);
  }
}

// The keys' blocks, then the queries'. The first of the heads that share a KV head orders them all.
extern "C" __global__ void __launch_bounds__(kProjectThreads)
    project(const __grid_constant__ SelectionArguments p) {
  const Head head(p);
  const int of_keys = ceil_div(p.keys, kProjectThreads);
  const bool is_k = head.block < of_keys;
  with_input(head, is_k, [&](auto x, const Input& input) {
    project_tokens<decltype(x)>(head, head.block - (is_k ? 0 : of_keys), input);
  });
}
