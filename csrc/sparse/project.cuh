// Each key's features: where it lies along the few directions in which keys differ most.
#pragma once
#include "sparse/block.cuh"
#include "sparse/product.cuh"

constexpr int kOctets = kDim / 8;  // of a token
constexpr int kSampleThreads = SAMPLE_THREADS, kProjectThreads = PROJECT_THREADS;

// A thread takes eight channels of some of the tokens. It reads them anew for each statistic, from
// the cache, since the registers do not hold them.
template <class T, class HeadOf>
DEVICE void take_sample(const Head& head, HeadOf head_of, const Strides& strides, Sample& sample) {
  constexpr int kAtOnce = kSampleThreads / kOctets;
  __shared__ i64 start[kSamples];
  __shared__ float size_log2[kSamples];
  __shared__ alignas(16) float sums[kAtOnce][kDim];
  const int own = threadIdx.x, channel = own % kOctets * 8;
  const Part part = head.parts()[1];
  const int width = part.end > part.start ? head.p.head_dim : 0;
  const T* const base = head_of(0);

  if (own < kSamples) {
    const int token = width ? head.order()[spaced(part, own, kSamples)] : 0;
    start[own] = head_of(own % head.p.heads_per_kv_head) - base + token * strides.token;
  }
  __syncthreads();
  auto for_each_slot = [&](auto visit) {
    constexpr int kBatch = kSamples / kAtOnce < 8 ? kSamples / kAtOnce : 8;  // loads in flight
    ROLLED
    for (int first = own / kOctets; first < kSamples; first += kBatch * kAtOnce) {
      Octet<T> x[kBatch];
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const Row<T> row(base + start[first + i * kAtOnce], strides.channel, channel, width);
        x[i] = row.template load<false>();
      }
      UNROLL
      for (int i = 0; i < kBatch; ++i) visit(first + i * kAtOnce, x[i]);
    }
  };

  for_each_slot([&](int slot, const Octet<T>& x) {
    float size = 0;
    UNROLL
    for (int i = 0; i < 8; ++i) size = ptx::max_nan(size, fabsf(x[i]));
    size = across_lanes<MaxNan, kOctets>(size);
    if (channel == 0) size_log2[slot] = ptx::log2(size);
  });
  __syncthreads();
  const float own_size = own < kSamples ? size_log2[own] : infinity();
  const bool finite = fabsf(own_size) < infinity();
  const float mean_size =
      across_block<Sum>(finite ? own_size : 0) / fmaxf(across_block<Sum>(finite), 1);
  const float typical = fminf(fmaxf(mean_size, -100), 100), largest = typical + kOutlierLog2;
  const float kept = fmaxf(across_block<Sum>(own_size <= largest), 1);
  const float shrink = ptx::exp2(-typical);  // so that no square overflows

  float mean[8] = {};
  for_each_slot([&](int slot, const Octet<T>& x) {
    UNROLL
    for (int i = 0; i < 8; ++i) mean[i] += size_log2[slot] <= largest ? x[i] * shrink : 0;
  });
  store_floats(sums[own / kOctets] + channel, mean);
  __syncthreads();
  if (own < kDim) {
    float total = 0;
    for (int i = 0; i < kAtOnce; ++i) total += sums[i][own];
    sums[0][own] = total / kept;
  }
  __syncthreads();
  load_floats(mean, sums[0] + channel);
  auto centred = [&](int slot, const Octet<T>& x, int i) {
    return size_log2[slot] <= largest ? x[i] * shrink - mean[i] : 0;
  };

  float squares = 0;
  for_each_slot([&](int slot, const Octet<T>& x) {
    UNROLL
    for (int i = 0; i < 8; ++i) squares += centred(slot, x, i) * centred(slot, x, i);
  });
  const float spread = fmaxf(sqrtf(across_block<Sum>(squares) / kept), 0x1p-16f);
  const float inverse = 1 / spread;
  for_each_slot([&](int slot, const Octet<T>& x) {
    store_halves(sample.tokens[slot] + channel,
                 to_halves([&](int i) { return centred(slot, x, i) * inverse; }));
  });
  if (own < kDim) sample.offset[own] = -sums[0][own] * inverse;
  if (own == 0) sample.spread = spread / shrink;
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
  DEVICE void set(const Vector& x) {
    UNROLL
    for (int i = 0; i < kDirections; ++i) of[i][threadIdx.x].bits = ptx::pack2<float16>(x[i], 0);
    __syncthreads();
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
    UNROLL
    for (int depth = 0; depth < kDepth; depth += 32) {
      const int own = depth + product.depth();
      Halves rows[4];
      UNROLL
      for (int r = 0; r < 4; ++r) {
        auto pair = [&](int i) {
          const uint2 a = *reinterpret_cast<const uint2*>(sample.tokens[own + i] + row);
          const uint2 b = *reinterpret_cast<const uint2*>(sample.tokens[own + i + 1] + row);
          return __byte_perm(r < 2 ? a.x : a.y, r < 2 ? b.x : b.y, r % 2 ? 0x7632 : 0x5410);
        };
        if constexpr (kTransposed) rows[r] = make_uint4(pair(0), pair(2), pair(4), pair(6));
        else rows[r] = load_halves(sample.tokens[row + r] + own);
      }
      product.add(rows, [&](int column) { return from.of[column] + depth; });
    }
    UNROLL
    for (int i = 0; i < kDirections / 4; ++i) {
      auto at = [&](int r) { return product.at(r, i / 2, i % 2) / kSampleNorm; };
      *reinterpret_cast<uint2*>(to.of[product.column(i / 2, i % 2)] + row) =
          make_uint2(ptx::pack2<float16>(at(0), at(1)), ptx::pack2<float16>(at(2), at(3)));
    }
  }
  __syncthreads();
}

// Gram-Schmidt. A thread has one element of each vector.
DEVICE void orthonormalize(Vector& x, float length) {
  UNROLL
  for (int i = 0; i < kDirections; ++i) {
    Vector dots;
    UNROLL
    for (int j = 0; j < kDirections; ++j) dots[j] = j < i ? 0 : x[i] * x[j];
    sum_across_block(dots);
    const float inverse = rsqrtf(fmaxf(dots[i], 1e-24f));
    x[i] *= inverse;
    UNROLL
    for (int j = i + 1; j < kDirections; ++j) x[j] -= x[i] * (dots[j] * inverse);
    x[i] *= length;
  }
}

// A block for each KV head, with a thread for each sampled token.
extern "C" __global__ void __launch_bounds__(kSamples)
    find_directions(const __grid_constant__ SelectionArguments p) {
  __shared__ Vectors by_token, by_channel;
  const Head head(p);
  const Sample &q = head.queries(), &k = head.keys();
  const int own = threadIdx.x;
  Vector x;
  UNROLL
  for (int i = 0; i < kDirections; ++i)
    x[i] = own == i * (kSamples / kDirections) ? Vectors::kLength : 0;
  ROLLED
  for (int round = 0;; ++round) {
    by_token.set(x);
    multiply<true>(by_channel, q, by_token);
    multiply<false>(by_token, k, by_channel);
    if (round == kDirectionRounds) break;
    multiply<true>(by_channel, k, by_token);
    multiply<false>(by_token, q, by_channel);
    by_token.get(x);
    orthonormalize(x, Vectors::kLength);
  }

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

  constexpr int kBatch = 2;  // steps whose loads are in flight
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
