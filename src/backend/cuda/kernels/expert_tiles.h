#pragma once

#include <algorithm>

#include "backend/cuda/call.h"

namespace strait::cuda {

inline constexpr int kExpertTileRows = 128;

// A step's routes sorted by expert, and cut into tiles that one block multiplies.
struct ExpertTiles {
  struct alignas(8) Start {
    int32_t route;
    int32_t tile;
  };

  int32_t* order = nullptr;
  Start* starts = nullptr;  // one an expert, and the end
  int experts = 0;

  static ExpertTiles of(const Call& call) {
    const Rows<int32_t> starts = call.value<int32_t>(call.launch.scratch[1]);
    return {call.value<int32_t>(call.launch.scratch[0]).data, reinterpret_cast<Start*>(starts.data),
            starts.width / 2 - 1};
  }

  int most_tiles(int routes) const { return std::min(routes, routes / kExpertTileRows + experts); }
};

}  // namespace strait::cuda
