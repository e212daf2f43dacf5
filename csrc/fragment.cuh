// A thread's share of 16 rows of a matrix product, which wgmma and mma.sync lay out alike: of every
// 8 columns, two neighbours in each of two rows. The four threads of a quad hold whole rows.
#pragma once
#include "config.cuh"

DEVICE constexpr int row_of(int i) { return i / 2 % 2; }             // of the thread's two
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }  // after its first
DEVICE int row_in_fragment(int r) { return lane_index() / 4 + 8 * r; }
DEVICE int first_column() { return lane_index() % 4 * 2; }
// Where a thread holds eight neighbouring channels of 32 in each row: the place of channel c.
DEVICE constexpr int octet_index(int r, int c) { return c / 2 * 4 + 2 * r + c % 2; }

constexpr int kScores = kCtaK / 2;
constexpr int kPWords = kScores * kPvBytes / 4;  // four for each step of P times V
constexpr int kQkSteps = kDim / 32, kPvSteps = kPWords / 4;

// Words a thread for this many channels of P times V.
DEVICE constexpr int product_words(int channels) { return channels / (kHalfProduct ? 4 : 2); }
