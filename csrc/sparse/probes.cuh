// Under a budget, a few of a head's queries attend exactly, and record what each pool gives them.
#pragma once
#include "sparse/block.cuh"
#include "sparse/product.cuh"

constexpr int kProbeThreads = PROBE_THREADS;
// Whether loading and converting K and V take few registers.
constexpr bool kLeanLoads = kAligned && sizeof(KType) == 2 && sizeof(VType) == 2 && !TURING;

DEVICE int position_of_probe(const Head& head, int probe) {
  return min(spaced(head.queries().ordered(), probe, kProbes), head.p.queries - 1);
}

// Where a row's pair of channels lies in a matrix of float16 that ProbedPool multiplies. A lane's
// octet of channels is spread over two operands.
DEVICE u32 pair_of(u32 row, u32 channel) {
  const u32 word = channel / 32 * 16 + channel % 8 / 4 * 8 + channel % 32 / 8 * 2 + channel % 4 / 2;
  return operand_word<kDim / 2>(row, word);
}

// A thread takes a channel. The rows before the mean's have random signs, and are orthogonal to it.
DEVICE void make_sketch(const Head& head, Sketch& sketch) {
  constexpr int kOfMean = kOnes - 1;
  const Sample &q = head.q_sample(), &k = head.k_sample(), &v = head.v_sample();
  const bool exists = threadIdx.x < kDim;
  const int c = threadIdx.x % kDim;
  const float mean = exists ? v.offset[c] : 0, squared_mean = across_block<Sum>(mean * mean);
  const float unit = mean * rsqrtf(fmaxf(squared_mean, 0x1p-100f));

  u32 bits = (c + 1) * 0x9e3779b9u;
  bits = (bits ^ bits >> 15) * 0x85ebca6bu, bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  Vector rows, along_mean;
  UNROLL
  for (int i = 0; i < kDirections; ++i) {
    rows[i] = i >= kOfMean ? 0 : (bits >> (16 + i) & 1 ? 1 : -1) * rsqrtf(kOfMean);
    along_mean[i] = rows[i] * unit;
  }
  sum_across_block(along_mean);
  UNROLL
  for (int i = 0; exists && i < kDirections; ++i)
    reinterpret_cast<u16*>(sketch.rows + pair_of(i, c))[c % 2] =
        ptx::pack2<float16>(i == kOfMean ? unit : rows[i] - along_mean[i] * unit, 0);

  // Q is rounded with its mean. Channels are balanced first, so it is their products that count.
  const float of_q = sqrtf(q.deviation[c] * q.deviation[c] + q.offset[c] * q.offset[c]);
  const float spread = across_block<Sum>(exists ? of_q * k.deviation[c] : 0) *
                       (q.spread * k.spread) * (fabsf(head.p.scale_log2) * kLn2) *
                       rsqrtf(head.p.head_dim);
  if (threadIdx.x) return;
  sketch.v_factor = ptx::reciprocal(v.spread) * rsqrtf(1 + squared_mean);
  sketch.logit_noise = fminf(head.p.logit_noise * spread, head.p.largest_logit_noise);
}

// The first block makes the KV head's sketch. In the others a thread takes eight channels.
extern "C" __global__ void __launch_bounds__(kSamples)
    take_probes(const __grid_constant__ SelectionArguments p) {
  const Head head(p);
  if (head.block == 0) return make_sketch(head, p.sketches[head.index]);
  const int index = (head.block - 1) * kSamples + threadIdx.x, channel = index % kOctets * 8;
  const int member = index / kOctets / kProbes, probe = index / kOctets % kProbes;
  const Side queries = head.queries();
  const bool any = queries.ordered().end > queries.ordered().start;
  const int token = any ? queries.order[position_of_probe(head, probe)] : -1;
  const Octet<QType> q = head.load(head.q(member), p.q_strides, token, channel);
  const float factor = p.scale_log2 * head.k_sample().spread;
  u32* const to = p.probes + head.query_head(member) * (kProbes * kDim / 2);
  UNROLL
  for (int i = 0; i < 8; i += 2)
    to[pair_of(probe, channel + i)] = ptx::pack2<float16>(q[i] * factor, q[i + 1] * factor);
}

// A pool's keys as the columns of products. A lane gives eight of every 32 channels of keys
// lane / 4 + 8 j, and gets the results of keys 8 j + 2 (lane % 4) + e, of row r at [j][2 r + e].
struct ProbedPool {
  const Head& head;
  int token[4];
  u32 unmasked;  // a bit for each key, from the lane's first result on
  float weight[4][2], squared_value[4][2];
  u32 values[2][4];  // along the sketch, as the second operand of weights times values
  Halves keys[kDim / 32][4];

  static DEVICE int depth(int step) { return 32 * step + lane_index() % 4 * 8; }

  DEVICE ProbedPool(const Head& head, int pool) : head(head) {
    const SelectionArguments& p = head.p;
    unmasked = p.unmasked_positions[head.padded_pool(pool)];
    const float* weights = p.weights + head.padded_pool(pool) * kPool + lane_index() % 4 * 2;
    UNROLL
    for (int j = 0; j < 4; ++j) {
      const int key = lane_index() / 4 + 8 * j;
      token[j] = unmasked >> key & 1 ? head.keys().order[pool * kPool + key] : -1;
      weight[j][0] = weights[8 * j], weight[j][1] = weights[8 * j + 1];
    }
    unmasked >>= lane_index() % 4 * 2;

    const Sketch& sketch = p.sketches[head.index];
    load(head.v(), p.v_strides, sketch.v_factor, nullptr);
    take_values(sketch, p.pooled_sketches[head.padded_pool(pool)]);
    load(head.k(), p.k_strides, ptx::reciprocal(head.k_sample().spread), head.k_sample().offset);
  }

  template <class T>
  DEVICE void load(const T* x, const Strides& strides, float factor, const float* offsets) {
    UNROLL
    for (int step = 0; step < kDim / 32; ++step) {
      float offset[8] = {};
      if (offsets) load_floats(offset, offsets + depth(step));
      UNROLL
      for (int j = 0; j < 4; ++j) {
        const Octet<T> raw = head.load(x, strides, token[j], depth(step));
        keys[step][j] = to_halves([&](int i) { return fmaf(raw[i], factor, offset[i]); });
      }
      if (!kLeanLoads || (kDim > 64 && step % 2)) ptx::schedule_fence(), ptx::arithmetic_fence();
    }
  }

  // The products of 16 rows of kDim halves with what was loaded last.
  DEVICE void multiply(float (&sums)[4][4], const u32* rows) const {
    UNROLL
    for (int i = 0; i < kDim / 16; ++i) {
      const uint4 a = reinterpret_cast<const uint4*>(rows)[32 * i + lane_index()];
      UNROLL
      for (int j = 0; j < 4; ++j)
        ptx::mma<Format::fp16, false>(reinterpret_cast<u32*>(sums[j]), &a.x,
                                      &keys[i / 2][j].x + i % 2 * 2);
      if (kDim == 256 && i % 4 == 3) ptx::schedule_fence();  // for want of registers
    }
  }

  // A record's sums come out of a product with row g + 8 r of the sketch at 4 (g / 2) + 2 r + g
  // % 2.
  DEVICE void take_values(const Sketch& sketch, PooledSketch& pooled) {
    const int g = lane_index() / 4;
    float x[4][4] = {}, mean[2] = {};
    multiply(x, sketch.rows);
    UNROLL
    for (int j = 0; j < 4; ++j) {
      UNROLL
      for (int e = 0; e < 2; ++e) {
        squared_value[j][e] =
            across_lanes<Sum, 32, 4>(x[j][e] * x[j][e] + x[j][2 + e] * x[j][2 + e]);
        if (g + 8 == kOnes) x[j][2 + e] = 1;
        mean[0] += weight[j][e] * x[j][e], mean[1] += weight[j][e] * x[j][2 + e];
      }
      UNROLL
      for (int r = 0; r < 2; ++r) values[r][j] = ptx::pack2<float16>(x[j][2 * r], x[j][2 * r + 1]);
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float sum = across_lanes<Sum, 4>(mean[r]);
      if (lane_index() % 4 == 0)
        pooled.of[g / 2 * 4 + 2 * r + g % 2].bits = ptx::pack2<float16>(sum, 0);
    }
  }

  // For 16 probes, whose records lie `stride` apart.
  DEVICE void record(const u32* probes, float bias_log2, ProbeRecord* records, int stride) const {
    float logits[4][4] = {}, header[2], sums[2][4] = {};
    u32 weights[8];
    multiply(logits, probes);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      float terms[4] = {}, largest = -kFloatMax;  // in the order of a record's first fields
      UNROLL
      for (int i = 0; i < 8; ++i) {
        float& logit = logits[i / 2][2 * r + i % 2];
        terms[0] += weight[i / 2][i % 2] * logit;  // a pooled key's logit is the mean of its keys'
        if (!(unmasked >> (i / 2 * 8 + i % 2) & 1)) logit = -infinity();
        largest = fmaxf(largest, logit);
      }
      largest = across_lanes<Max, 4>(largest);
      UNROLL
      for (int j = 0; j < 4; ++j) {
        const float a = ptx::exp2(logits[j][2 * r] - largest);
        const float b = ptx::exp2(logits[j][2 * r + 1] - largest);
        terms[1] += a * a + b * b;
        terms[2] += a * a * squared_value[j][0] + b * b * squared_value[j][1];
        weights[2 * j + r] = ptx::pack_halves(a, b);
      }
      const int t = lane_index() % 4;
      header[r] = scatter_across_lanes<Sum>(terms) + (t == 0 ? bias_log2 : t == 3 ? largest : 0);
    }
    UNROLL
    for (int i = 0; i < 4; ++i)
      ptx::mma_16_bit<float16>(sums[i % 2], weights + i / 2 * 4, values[i % 2] + i / 2 * 2);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      ProbeRecord& to = records[(lane_index() / 4 + 8 * r) * stride];
      reinterpret_cast<float*>(&to)[lane_index() % 4] = header[r];
      reinterpret_cast<uint2*>(to.sums)[lane_index() % 4] =
          make_uint2(ptx::pack2<float16>(sums[0][2 * r], sums[0][2 * r + 1]),
                     ptx::pack2<float16>(sums[1][2 * r], sums[1][2 * r + 1]));
    }
  }
};

// A warp takes a pool.
extern "C" __global__ void __launch_bounds__(kProbeThreads, !kLeanLoads || kDim == 256 ? 1
                                                            : kDim == 64               ? 4
                                                                                       : 3)
    probe(const __grid_constant__ SelectionArguments p) {
  const Head head(p, false);  // an SM's blocks then share the probes in its L1 cache
  const int pool = head.block * (kProbeThreads / 32) + warp_index();
  if (pool >= p.pools) return;
  const ProbedPool probed(head, pool);
  const float bias_log2 = p.pooled_bias[head.index * p.pools + pool] * kLog2E;
  ROLLED
  for (int first = 0; first < p.heads_per_kv_head * kProbes; first += 16) {
    const i64 probe = head.query_head(0) * kProbes + first;
    probed.record(p.probes + probe * (kDim / 2), bias_log2, p.records + probe * p.pools + pool,
                  p.pools);
  }
}
