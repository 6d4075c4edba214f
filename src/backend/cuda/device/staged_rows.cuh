#pragma once

#include "backend/cuda/device/bit_tricks.cuh"
#include "backend/cuda/device/tensor_cores.cuh"
#include "plan/cuda_packing.h"

namespace strait::cuda {

__device__ constexpr Fragment kOnes = {twice(0x3F80), twice(0x3F80), twice(0x3F80), twice(0x3F80)};

// Up to eight rows of activations in shared memory, padded with zeros to whole chunks.
class StagedRows {
 public:
  STRAIT_PORTABLE static int padded(int width) { return round_up(width, Bricks::kColumns); }

  // Elements from row to row; the extra piece spreads the rows over the banks.
  STRAIT_PORTABLE static int stride(int width) { return padded(width) + kPiece; }

  STRAIT_DEVICE StagedRows(const Act* data, int rows, int width)
      : address_(shared_address(data + min(lane_id() % 8, rows - 1) * stride(width) +
                                lane_id() / 8 * kPiece)) {}

  // For a lone row, the columns of the MMA serve to keep the sums of a brick's eight steps apart:
  // column n gets step n, and zeros in every other step. `zeros` is a piece of them.
  STRAIT_DEVICE void multiply_apart(float (&sums)[4], const Fragment& a, int step, Shared zeros) {
    if (step / 2 != loaded_) {
      loaded_ = step / 2;
      two_steps_ = load_blocks(
          lane_id() % 8 - lane_id() / 16 == 2 * loaded_ ? address_ + 64 * loaded_ : zeros);
    }
    multiply(sums, a, step);
  }

  // The sums of a lone row's eight steps, placed as multiply_apart() places its own.
  STRAIT_DEVICE void add_up_steps(float (&sums)[4]) const {
    const Fragment steps = load_blocks(address_ + lane_id() % 8 * 32 - lane_id() / 16 * 32);
    mma(sums, kOnes, steps.at[0], steps.at[1]);
  }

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

}  // namespace strait::cuda
