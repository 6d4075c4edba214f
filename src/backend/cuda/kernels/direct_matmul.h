#pragma once

#include "backend/cuda/kernels/products.h"
#include "backend/cuda/mapped_matrix.h"
#include "backend/cuda/ring.h"
#include "plan/cuda_packing.h"

// Hopper's products with many rows. Its tensor cores read bf16 weights as they are stored, and FP8
// ones with an FP8 input; bricks reach them through registers. A tile is 256 weight rows by up to
// 128 activation rows, which lie on the axis whose width is free. One warpgroup of a block copies,
// and two multiply. Blocks take tiles in turn; where there are too few, a cluster of blocks shares
// each tile's columns.
//
// The experts' two products are one kernel, so that the weights never stop coming: a down tile
// waits only until the gated tiles of its own rows are in memory.
namespace strait::cuda::direct {

inline constexpr int kThreads = 3 * 128;
inline constexpr int kHalfRows = 128;  // of a tile's weights: gates, ups, or half of a plain run
inline constexpr int kTileRows = 2 * kHalfRows;
inline constexpr int kMostSplits = 8;

// A stage has a *chunk* of columns: each half's weights, the scales of FP8, and from
// Arguments::x_at on the input, as strips of kCudaChunkBytes.
inline constexpr int kPlainHalfBytes = kHalfRows * kCudaChunkBytes;
inline constexpr int kWeightScalesAt = 2 * kPlainHalfBytes;
inline constexpr int kXScalesAt = kWeightScalesAt + kTileRows * sizeof(float);
inline constexpr int kScalesEnd = kXScalesAt + kCudaTileRows * sizeof(float);

// What a block has in shared memory before its ring.
inline constexpr int kRingAt = 18 << 10;

struct Arguments {
  CUtensorMap maps[kMostProducts];
  Product products[kMostProducts];
  int half_bytes[kMostProducts];  // of a chunk's weights
  int count;
  int rows;
  ExpertTiles sorted;
  bool routes_are_new;  // the kernel before wrote them
  bool reads_once;
  Ring ring;
  int x_at;
  int strip_bytes;
  int leads[2];  // the most whole stages of weights on their way, in the first lap and later
  int splits;
  int first_tile;
  int end_tile;
  // The kernel before has the tiles up to `first_tile`. It lets this one start only once their
  // input is there, so this one waits for it only at its end.
  bool beside_previous;
  // If the first product makes the input of the last, about so many tiles of that take as long as
  // one of it. Else 0.
  int relay_ratio;
};

STRAIT_PORTABLE inline int weight_tiles(const Product& p) {
  return ceil_div(p.width, p.gated ? kHalfRows : kTileRows);
}

STRAIT_PORTABLE inline int strips_of(const Product& p) { return p.matrix.is_bricks() ? 2 : 1; }

STRAIT_PORTABLE inline int chunks_of(const Product& p) {
  return ceil_div(p.x.width, strips_of(p) * kCudaChunkBytes);
}

// The rows of a strip that the gatherers write for so many of the input.
STRAIT_PORTABLE constexpr int gathered_rows(int rows) {
  return round_up(rows, rows <= 16 ? 16 : 32);
}

// For a step of so many rows.
void multiply(const Call& call, std::span<const Product> products, int rows);

// For multiply().
void start(Gpu& gpu, Arguments& a, int blocks);
int most_clusters(Gpu& gpu, int splits);

}  // namespace strait::cuda::direct
