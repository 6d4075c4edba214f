#pragma once

#include "backend/cuda/call.h"

namespace strait::cuda {

// A step's routes sorted by expert, and cut into tiles that one block multiplies.
struct ExpertTiles {
  struct alignas(16) Tile {
    int32_t expert;
    int32_t first;
    int32_t count;
    int32_t finished;  // so many parts of its gated product are in memory
  };

  int32_t* order = nullptr;
  int32_t* count = nullptr;
  Tile* tiles = nullptr;

  static ExpertTiles of(const Call& call) {
    int32_t* table = call.value<int32_t>(call.launch.scratch[1]).data;
    return {call.value<int32_t>(call.launch.scratch[0]).data, table,
            reinterpret_cast<Tile*>(table) + 1};
  }

  STRAIT_PORTABLE static Tile dense_tile(int index, int rows) {
    const int left = rows - index * kCudaTileRows;
    return {0, index * kCudaTileRows, left < kCudaTileRows ? left : kCudaTileRows};
  }
};

}  // namespace strait::cuda
