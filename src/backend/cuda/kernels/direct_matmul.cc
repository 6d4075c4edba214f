// Hopper's products with many rows: sizes the ring, and shares the tiles out among blocks.
#include "backend/cuda/kernels/direct_matmul.h"

#include <algorithm>
#include <climits>
#include <utility>

namespace strait::cuda::direct {
namespace {

int half_bytes_of(const WeightView& matrix) {
  return matrix.is_bricks() ? kHalfRows / Bricks::kRows * Bricks(layout_of(matrix.format)).bytes()
                            : kPlainHalfBytes;
}

// Few rows, or narrow weights, leave room for more stages.
void size_ring(const Gpu& gpu, Arguments& a) {
  int strips = 0;
  const int room = gpu.ring_room() - kRingAt;
  for (int i = 0; i < a.count; ++i) {
    const int bytes = a.products[i].x_scales ? kScalesEnd : 2 * a.half_bytes[i];
    a.x_at = std::max(a.x_at, round_up(bytes, 1024));
    strips = std::max(strips, strips_of(a.products[i]));
  }
  a.strip_bytes = std::min(gathered_rows(a.rows), kCudaTileRows) * kCudaChunkBytes;
  a.ring.stage_bytes = a.x_at + strips * a.strip_bytes;
  a.ring.stages = std::min(room / a.ring.stage_bytes, Ring::kMostStages);
}

// The most blocks that each of so many tiles can have, with all of them running at once.
int splits_for(Gpu& gpu, int tiles, int chunks) {
  int splits = std::min({kMostSplits, ceil_div(chunks, 2), gpu.multiprocessors / tiles});
  while (splits > 1 && most_clusters(gpu, splits) < tiles) --splits;
  return std::max(splits, 1);
}

// For so many tiles from a.first_tile on.
void start_tiles(Gpu& gpu, Arguments& a, int tiles) {
  const int blocks = std::min(tiles, gpu.multiprocessors) * a.splits;
  const int stage_bytes = 2 * std::ranges::min(std::span(a.half_bytes, a.count));
  // With few rows the memory is the limit, and other kernels still run during the first lap.
  const auto lead = [&](int kilobytes) {
    return a.reads_once ? ceil_div((kilobytes << 10) * gpu.multiprocessors, stage_bytes * blocks)
                        : a.ring.stages;
  };
  a.leads[1] = lead(48);
  a.leads[0] = a.routes_are_new ? a.leads[1] : lead(16);
  start(gpu, a, blocks);
}

}  // namespace

void multiply(const Call& call, std::span<const Product> products, int rows) {
  Arguments a{.count = static_cast<int>(products.size()),
              .rows = rows,
              .routes_are_new = call.launch.find<op::ExpertsUp>() != nullptr,
              .reads_once = rows <= kCudaTileRows,
              .splits = 1,
              .end_tile = INT_MAX};
  int tiles = 0;
  int chunks = INT_MAX;
  for (int i = 0; i < a.count; ++i) {
    const Product& p = a.products[i] = products[i];
    a.maps[i] = p.matrix.is_bricks() ? map_bricks(p.matrix, kHalfRows)
                                     : map_matrix(call, p.matrix, kHalfRows, 1);
    a.half_bytes[i] = half_bytes_of(p.matrix);
    if (p.routed) a.sorted = ExpertTiles::of(call);
    tiles += weight_tiles(p) * ceil_div(rows, kCudaTileRows);
    chunks = std::min(chunks, p.logits ? 1 : chunks_of(p));  // a cluster writes no logits
  }
  size_ring(call.gpu, a);
  const int multiprocessors = call.gpu.multiprocessors;
  if (a.sorted.order != nullptr) {
    a.reads_once = rows <= 4 * kCudaTileRows;  // an expert then seldom has two tiles
    if (const int last = a.count - 1; last > 0 && products[0].gated && products[last].routed) {
      const auto time_of = [&](int i) {
        return chunks_of(products[i]) * a.half_bytes[i] + kPlainHalfBytes;
      };
      a.relay_ratio = ceil_div(time_of(0), time_of(last));
    }
    return start_tiles(call.gpu, a, multiprocessors);
  }
  // A few tiles too many would leave half the card idle. They go first instead, in clusters, which
  // delays some blocks of the rest. That costs little, since the memory sets the pace.
  if (tiles > multiprocessors && tiles <= multiprocessors + multiprocessors / kMostSplits) {
    a.end_tile = tiles - multiprocessors;
    a.splits = splits_for(call.gpu, a.end_tile, chunks);
    start_tiles(call.gpu, a, a.end_tile);
    a.first_tile = std::exchange(a.end_tile, tiles);
    a.beside_previous = true;
    tiles = multiprocessors;
  }
  a.splits = splits_for(call.gpu, tiles, chunks);
  start_tiles(call.gpu, a, tiles);
}

}  // namespace strait::cuda::direct
