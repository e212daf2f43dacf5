// How the mma.sync kernels bring operands to shared memory, and from there to registers.
#pragma once
#include "config.cuh"
#include "ptx/copy.cuh"
#include "ptx/math.cuh"
#include "ptx/mma.cuh"

constexpr int kFragments = kWarpQ / 16, kThreads = ATTENTION_THREADS;
constexpr int kCopyThreads = PING_PONG ? kThreads / 2 : kThreads;  // that share one copy

// With two fragments a warp, no register is left to keep an address that follows from this.
DEVICE u32 thread_index() { return kFragments > 1 ? ptx::opaque(threadIdx.x) : threadIdx.x; }

// Each warp copies one stretch, so that its addresses differ by small constants. There is no
// branch, so that working them out can hide among products.
template <class T>
DEVICE void start_copy(T& to, const T& from, bool wanted = true) {
  constexpr int kSteps = ceil_div(sizeof(T), 16 * kCopyThreads);
  const u32 thread = PING_PONG ? thread_index() % kCopyThreads : thread_index();
  const u32 first = 16 * (thread / 32 * 32 * kSteps + thread % 32);
  const u8* source = reinterpret_cast<const u8*>(&from) + first;
  UNROLL
  for (int at = 0; at < 512 * kSteps; at += 512) {
    const bool inside = sizeof(T) % (16 * kCopyThreads) == 0 || first + at < sizeof(T);
    ptx::copy_16_bytes(ptx::shared_address(&to) + first + at, source + at, wanted && inside);
  }
}

// Loads 16 rows by 32 bytes of an image as operands: one first operand, or two second ones.
// The swizzle only involves a lane's own row, so an address costs at most one XOR.
template <class Matrix, bool kFirst>
struct Operands {
  u32 base, own;

  DEVICE Operands(const Matrix& matrix, int first_row = 0) {
    const int lane = thread_index() % 32, low = lane / 8 % 2, high = lane / 16;
    base = ptx::shared_address(&matrix) + Matrix::unswizzled(first_row, 0);
    own = Matrix::offset(lane % 8 + 8 * (kFirst ? low : high), 16 * (kFirst ? high : low));
  }
  DEVICE void load(u32 (&to)[4], int row, int step) const {
    const u32 within = 32 * step % Matrix::kWidth;
    ptx::load_matrices(to, base + (own ^ within) + Matrix::unswizzled(row, 32 * step - within));
  }
};
