#pragma once

#include <algorithm>

#include "base/portable.h"

namespace strait::cuda {

// A tile is two runs of eight rows, so that it can hold gate rows above their up rows.
struct TileRows {
  int upper;
  int lower;
};

// The tiles of one group of a matrix, whose first 2 * `gated` rows are gates and then ups.
struct Tiling {
  int rows;
  int gated;

  STRAIT_PORTABLE int tiles() const { return ceil_div(rows, 16); }
  STRAIT_PORTABLE bool is_gated(int tile) const { return 8 * tile < gated; }

  // Past the end it repeats the last rows.
  STRAIT_PORTABLE TileRows rows_of(int tile, int group = 0) const {
    const int first = group * rows;
    if (is_gated(tile)) return {first + 8 * tile, first + 8 * tile + gated};
    const int last = round_up(rows, 8) - 8;
    return {first + std::min(16 * tile, last), first + std::min(16 * tile + 8, last)};
  }
};

}  // namespace strait::cuda
