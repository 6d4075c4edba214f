#pragma once

#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/kernels/direct_matmul.h"
#include "backend/cuda/tiling.h"

// The order in which the blocks of a direct product take its tiles.
namespace strait::cuda::direct {

struct Tile {
  ExpertTiles::Tile rows;
  int of_input;  // which of the tiles of rows that is
  int product;
  int first_feature;
  int first_chunk;
  int end_chunk;  // 0 after a block's last tile

  // Where a half's rows start in a group of the matrix, or a negative number if it has none.
  STRAIT_DEVICE int weight_row(const Product& p, int half) const {
    const int row = first_feature + half * (p.gated ? p.width : kHalfRows);
    return p.gated || row < p.width ? p.first_row + row : -1;
  }
  STRAIT_DEVICE int route(const Arguments& a, int row) const {
    return a.products[product].routed ? a.sorted.order[rows.first + row] : rows.first + row;
  }
};

// A block's tiles. While weights stream, each load takes a microsecond, so a warp looks up as many
// tiles at once as it has lanes.
class Tiles {
 public:
  STRAIT_DEVICE explicit Tiles(const Arguments& a)
      : a_(a), routed_tiles_(a.sorted.order != nullptr ? __ldcg(a.sorted.count) : 0) {
    for (int i = 0; i < a.count; ++i) total_ += count_of(a.products[i]);
    total_ = min(total_, a.end_tile);
    // A last round of a few blocks could not keep the memory busy, so all rounds are made equal.
    const int count = total_ - a.first_tile;
    workers_ = ceil_div(count, max(ceil_div<int>(count, gridDim.x / a.splits), 1));
  }

  // Its end_chunk is 0 after the last.
  STRAIT_DEVICE Tile next() {
    if (taken_ % kWarp == 0) {
      const int round = taken_ + lane_id();
      const int index = a_.relay_ratio > 0 ? index_in_relay(round) : index_in(round);
      own_ = index < total_ ? find(index) : Tile{};
    }
    const auto take = [&](int value) { return __shfl_sync(kAllLanes, value, taken_ % kWarp); };
    const Tile tile{{take(own_.rows.expert), take(own_.rows.first), take(own_.rows.count)},
                    take(own_.of_input),
                    take(own_.product),
                    take(own_.first_feature),
                    take(own_.first_chunk),
                    take(own_.end_chunk)};
    ++taken_;
    return tile;
  }

 private:
  STRAIT_DEVICE int row_tiles_of(const Product& p) const {
    return p.routed ? routed_tiles_ : ceil_div(a_.rows, kCudaTileRows);
  }
  STRAIT_DEVICE int count_of(const Product& p) const { return row_tiles_of(p) * weight_tiles(p); }

  STRAIT_DEVICE int index_in(int round) const {
    const int worker = blockIdx.x / a_.splits;
    return worker < workers_ ? a_.first_tile + worker + round * workers_ : total_;
  }

  // The blocks that have one gated tile fewer make up for it with the first down tiles.
  STRAIT_DEVICE int index_in_relay(int round) const {
    const int block = blockIdx.x;
    const int blocks = gridDim.x;
    const int gated = count_of(a_.products[0]);
    if (block + round * blocks < gated) return block + round * blocks;
    const int busy = gated % blocks;
    const int extra_rounds = busy > 0 ? a_.relay_ratio : 0;
    round -= gated / blocks;
    if (block >= busy && round < extra_rounds)
      return gated + block - busy + round * (blocks - busy);
    round -= block < busy ? 1 : extra_rounds;
    return gated + extra_rounds * (blocks - busy) + round * blocks + blocks - 1 - block;
  }

  STRAIT_DEVICE Tile find(int index) const {
    int product = 0;
    for (; index >= count_of(a_.products[product]); ++product)
      index -= count_of(a_.products[product]);
    const Product& p = a_.products[product];
    const TilePlace place =
        TilePlace::of(index, row_tiles_of(p), weight_tiles(p), kBandRows / kCudaTileRows);
    const int chunks = chunks_of(p);
    const int rank = blockIdx.x % a_.splits;
    return {p.routed ? a_.sorted.tiles[place.of_input]
                     : ExpertTiles::dense_tile(place.of_input, a_.rows),
            place.of_input,
            product,
            place.of_weights * (p.gated ? kHalfRows : kTileRows),
            chunks * rank / a_.splits,
            chunks * (rank + 1) / a_.splits};
  }

  const Arguments& a_;
  int routed_tiles_;
  int total_ = 0;
  int workers_;
  int taken_ = 0;
  Tile own_;
};

}  // namespace strait::cuda::direct
