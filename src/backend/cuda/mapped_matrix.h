#pragma once

#include <cuda.h>

#include "backend/cuda/call.h"

namespace strait::cuda {

inline constexpr int kCudaChunkBytes = 128;

// A matrix as Hopper's copy engine sees it, if it is row-major: as boxes of so many rows by so many
// chunks of 128 bytes, which arrive chunk after chunk.
CUtensorMap map_matrix(const Call& call, const WeightView& matrix, int box_rows, int box_chunks);

// The same for boxes that are one brick wide. The rows of this map are rows of bricks.
CUtensorMap map_bricks(const WeightView& matrix, int box_rows);

}  // namespace strait::cuda
