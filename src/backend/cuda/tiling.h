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
  STRAIT_PORTABLE int row_of(int tile, int half, int group) const {
    const int plain = std::min(16 * tile + 8 * half, ((rows + 7) & -8) - 8);
    return group * rows + (is_gated(tile) ? 8 * tile + half * gated : plain);
  }
  STRAIT_PORTABLE TileRows rows_of(int tile, int group = 0) const {
    return {row_of(tile, 0, group), row_of(tile, 1, group)};
  }
};

// A product of many rows takes a band of its input at a time, which stays in the L2 cache while the
// weights pass.
inline constexpr int kBandRows = 2048;

struct TilePlace {
  int of_input;
  int of_weights;

  // Of the tile with this index. The counts are of tiles.
  STRAIT_PORTABLE static TilePlace of(int index, int inputs, int weights, int in_band) {
    const int first = index / (in_band * weights) * in_band;
    const int band = std::min(in_band, inputs - first);
    index -= first * weights;
    return {first + index % band, index / band};
  }
};

}  // namespace strait::cuda
