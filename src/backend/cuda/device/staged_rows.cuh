#pragma once

#include "backend/cuda/device/bit_tricks.cuh"
#include "backend/cuda/device/tensor_cores.cuh"
#include "plan/cuda_packing.h"

namespace strait::cuda {

STRAIT_DEVICE Fragment filled_with(uint32_t pair) { return {pair, pair, pair, pair}; }

// Up to eight rows of activations in shared memory, padded with zeros to whole chunks.
class StagedRows {
 public:
  STRAIT_PORTABLE static int padded(int width) { return round_up(width, Bricks::kColumns); }

  // Elements from row to row; the extra piece spreads the rows over the banks.
  STRAIT_PORTABLE static int stride(int width) { return padded(width) + kPiece; }

  STRAIT_DEVICE StagedRows(const Act* data, int rows, int width)
      : address_(shared_address(data + min(lane_id() % 8, rows - 1) * stride(width) +
                                lane_id() / 8 * kPiece)) {}

  STRAIT_DEVICE StagedRows from(int column) const {
    StagedRows rest = *this;
    rest.address_ += column * sizeof(Act);
    return rest;
  }

  // sums += a times columns 16 step to 16 step + 15. Steps must come in order, from 0.
  STRAIT_DEVICE void multiply(float (&sums)[4], const Fragment& a, int step) {
    if (step / 2 != loaded_) two_steps_ = load_blocks(address_ + 64 * (loaded_ = step / 2));
    mma(sums, a, two_steps_.at[step % 2 * 2], two_steps_.at[step % 2 * 2 + 1]);
  }

 private:
  Shared address_;
  Fragment two_steps_;
  int loaded_ = -1;
};

// One staged row, for bricks. The columns of the MMA then serve to keep the sums of a brick's eight
// steps apart, so lane t of a quad gets those of steps 2 t and 2 t + 1.
class LoneRow {
 public:
  // The row is staged times this, so that its products with tiny codes are normal floats.
  static constexpr double kFactor = 0x1p64;
  // The code that add_up_steps() multiplies by.
  static constexpr float kSumUnit = 128;

  // What staging stores for a piece of the input of a product with so many rows.
  template <class Layout>
  STRAIT_DEVICE static uint4 staged(uint4 bits, int rows) {
    if (!Layout::kHasLoneRow || rows > 1) return bits;
    const auto scaled = [](uint32_t pair) { return fma_pairs(pair, twice_two_to(64)); };
    return {scaled(bits.x), scaled(bits.y), scaled(bits.z), scaled(bits.w)};
  }

  // A chunk has one or two `bricks`. No two rows that ldmatrix reads together share a bank.
  STRAIT_DEVICE LoneRow(const Act* data, int bricks) {
    constexpr int kNextBrick = kBrickBytes / sizeof(uint4);
    __shared__ alignas(32) uint4 zeros[kNextBrick + 2];
    const int step = lane_id() % 8;
    const int piece = lane_id() / 8 % 2;
    const Shared of_step = shared_address(data + 16 * step);
    steps_ = of_step + 16 * (piece ^ step / 4) + lane_id() / 16 * (bricks - 1) * kBrickBytes;
    zeros[1 - piece] = zeros[kNextBrick + 1 - piece] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool mine = step / 2 == 2 * i + lane_id() / 16;
      own_steps_[i] = opaque(mine ? of_step + 16 * piece : shared_address(&zeros[1 - piece]));
      column_bytes_[i] = opaque(mine ? sizeof(Act) : 0);
    }
  }

  STRAIT_DEVICE LoneRow from(int column) const {
    LoneRow rest = *this;
    rest.steps_ += column * sizeof(Act);
#pragma unroll
    for (int i = 0; i < 2; ++i) rest.own_steps_[i] += column * column_bytes_[i];
    return rest;
  }

  // Multiplies by the first or the second brick's codes_of(step). Two steps share a right operand
  // that is zero outside their own two columns, so each needs its own sums: the even columns of
  // sums[0] and the odd columns of sums[1] count.
  template <class CodesOf>
  STRAIT_DEVICE void multiply(int brick, float (&sums)[2][4], CodesOf codes_of) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Fragment x = load_blocks(own_steps_[i] + brick * kBrickBytes);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        mma(sums[step % 2], codes_of(4 * i + step), x.at[step / 2 * 2], x.at[step / 2 * 2 + 1]);
      }
    }
  }

  template <int kBricks>
  STRAIT_DEVICE void add_up_steps(float (&sums)[kBricks][4]) const {
    const Fragment x = load_blocks(steps_);
#pragma unroll
    for (int i = 0; i < kBricks; ++i) {
      mma(sums[i], filled_with(twice(kSumUnit)), x.at[2 * i], x.at[2 * i + 1]);
    }
  }

 private:
  static constexpr int kBrickBytes = Bricks::kColumns * sizeof(Act);

  // The rows that this lane gives ldmatrix: for all steps, and for the first and the last four.
  Shared steps_;
  Shared own_steps_[2];
  uint32_t column_bytes_[2];  // 0 where the lane points at zeros
};

}  // namespace strait::cuda
