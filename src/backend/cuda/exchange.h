#pragma once

#include <cstdint>

#include "plan/cuda_kernels.h"

namespace strait::cuda {

// Where the blocks of one read_streams kernel pass its scratch values to each other. A word is its
// own flag: all ones, a NaN that no arithmetic gives, until it is written. That takes half the time
// of a barrier and a load, but needs memory that nothing else writes to. It starts as all ones.
struct Exchange {
  static constexpr int kMostBlocks = 128;
  static constexpr int kSums = kCudaHeldColumns + 16;  // the rank, then the gates

  // Many blocks read a sum, so launches take turns with two sets and each clears the other.
  using Sums = uint32_t[kCudaHeldStreams][kCudaFewRows][kSums];
  Sums sums[2];
  // A block has its own copy of the turn, since another may finish before it starts.
  uint32_t turns[kMostBlocks];
  // Each has one reader, which clears it.
  uint16_t normed[kCudaFewRows][kCudaHeldStreams][kCudaHeldWidth];
};

}  // namespace strait::cuda
