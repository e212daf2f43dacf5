// Reading and writing the caller's tensors, eight channels at a time.
#pragma once
#include "ptx/convert.cuh"

constexpr bool kAligned = ALIGNED;  // rows can be moved 16 bytes at a time

struct Strides {
  i64 batch, head, token, channel;  // in elements

  DEVICE i64 of(int b, int h, int t) const { return b * batch + h * head + t * token; }
};

// Eight channels as they lie in memory. Converting them is a step of its own, so that a thread
// can have many loads in flight.
template <class T>
struct Octet {
  static constexpr int kWords = 2 * sizeof(T);
  u32 words[kWords];

  DEVICE float operator[](int i) const {
    if constexpr (kSame<T, float32>) return __uint_as_float(words[i]);
    else return ptx::unpack<T>(words[i / 2], i % 2);
  }
};

// A token's channels from `first` on. Those from head_dim on read as zero.
template <class T>
struct Row {
  const T* start;
  i64 stride;
  int left;

  DEVICE Row(const T* token, i64 stride, int first, int head_dim)
      : start(token + first * (kAligned ? 1 : stride)), stride(stride), left(head_dim - first) {}

  // A last use leaves the L2 cache to the workspace.
  template <bool kLastUse = true>
  DEVICE Octet<T> load(int channel = 0) const {
    Octet<T> x = {};
    if constexpr (kAligned) {
      UNROLL
      for (int i = 0; i < x.kWords; i += 4) {
        if (channel >= left) continue;
        const uint4* from = reinterpret_cast<const uint4*>(start + channel) + i / 4;
        const uint4 v = kLastUse ? __ldcs(from) : __ldg(from);
        x.words[i] = v.x, x.words[i + 1] = v.y, x.words[i + 2] = v.z, x.words[i + 3] = v.w;
      }
    } else {
      UNROLL
      for (int i = 0; i < 8; ++i) {
        if (channel + i >= left) continue;
        const T value = start[(channel + i) * stride];
        if constexpr (kSame<T, float32>) x.words[i] = __float_as_uint(value);
        else x.words[i / 2] |= u32(value.bits) << 16 * (i % 2);
      }
    }
    return x;
  }
};

// Values beyond the type's range are clamped; NaN stays.
template <class T>
DEVICE void store_octet(T* row, int channel, int head_dim, const float (&x)[8]) {
  u32 words[Octet<T>::kWords];
  UNROLL
  for (int i = 0; i < Octet<T>::kWords; ++i) {
    if constexpr (kSame<T, float32>) words[i] = __float_as_uint(ptx::clamp_finite(x[i]));
    else words[i] = ptx::pack2<T>(x[2 * i], x[2 * i + 1]);
  }
  if constexpr (kAligned) {
    UNROLL
    for (int i = 0; i < Octet<T>::kWords; i += 4) {
      if (channel >= head_dim) continue;
      reinterpret_cast<uint4*>(row + channel)[i / 4] =
          make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]);
    }
  } else {
    UNROLL
    for (int i = 0; i < 8; ++i) {
      if (channel + i >= head_dim) continue;
      if constexpr (kSame<T, float32>) row[channel + i] = __uint_as_float(words[i]);
      else row[channel + i].bits = words[i / 2] >> 16 * (i % 2);
    }
  }
}

// Eight floats of our own, at a multiple of 16 bytes.
DEVICE void load_floats(float* to, const float* from) {
  UNROLL
  for (int i = 0; i < 8; i += 4) {
    const float4 v = *reinterpret_cast<const float4*>(from + i);
    to[i] = v.x, to[i + 1] = v.y, to[i + 2] = v.z, to[i + 3] = v.w;
  }
}

DEVICE void store_floats(float* to, const float* from) {
  UNROLL
  for (int i = 0; i < 8; i += 4)
    *reinterpret_cast<float4*>(to + i) =
        make_float4(from[i], from[i + 1], from[i + 2], from[i + 3]);
}
