#pragma once

#include "backend/cuda/device/tensor_cores.cuh"

namespace strait::cuda {

// Up to eight rows of activations in shared memory.
struct Staging {
  Act* data;
  int rows;
  int width;  // a multiple of 64

  // Elements from row to row; the extra piece spreads the rows over the banks.
  STRAIT_PORTABLE int stride() const { return width + kPiece; }
  STRAIT_PORTABLE int bytes() const { return rows * stride() * sizeof(Act); }

  STRAIT_DEVICE uint4& piece(int row, int column) const {
    return *reinterpret_cast<uint4*>(data + row * stride() + column);
  }

  // What a lane gives ldmatrix for the right operands of 32 columns.
  STRAIT_DEVICE Shared lane_address(int column) const {
    return shared_address(&piece(min(lane_id() % 8, rows - 1), column + lane_id() / 8 * kPiece));
  }
};

}  // namespace strait::cuda
