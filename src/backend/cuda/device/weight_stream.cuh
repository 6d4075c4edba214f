#pragma once

#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/device/weight_layouts.cuh"

namespace strait::cuda {

inline constexpr int kMostStreams = 16;  // of a block

// Some of the integers from `first` up to `end`.
struct Strided {
  int first;
  int end;
  int step;
};

// Each warp's buffers for weights, at the start of the block's shared memory.
struct Rings {
  int bytes;          // for each warp, a multiple of 64
  bool paced = true;  // a BlockStream asks for its first items one after another

  STRAIT_DEVICE int own_bytes() const { return bytes & ~127; }
  STRAIT_DEVICE std::byte* mine() const { return shared_memory() + warp_id() * own_bytes(); }
};

STRAIT_DEVICE float4 both_sets(const float (&sums)[2][4]) {
  return {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2],
          sums[0][3] + sums[1][3]};
}

// One warp's share of a matrix-vector product: the same chunks of each of a series of tiles, read
// through a ring of its own. It needs no input to start, so it fills the ring before the kernel
// waits for its predecessor, and it runs on from tile to tile without a gap.
template <class Layout, class RowsOf>
class WeightStream {
 public:
  // rows_of(tile) gives its TileRows.
  STRAIT_DEVICE WeightStream(Layout, const WeightView& matrix, Strided tiles, Strided chunks,
                             Rings rings, RowsOf rows_of)
      : matrix_(matrix),
        tiles_(tiles),
        chunks_(chunks),
        stage_(__shfl_sync(kAllLanes, shared_address(rings.mine()), 0)),
        target_(opaque(stage_)),
        stages_(min(rings.own_bytes() / Layout::kStageBytes, kMaxStages)),
        last_stage_(stage_ + (stages_ - 1) * Layout::kStageBytes),
        rows_of_(rows_of),
        next_tile_(chunks.first < chunks.end ? tiles.first : tiles.end) {
    open_tile();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) refill();
  }

  // For each tile calls finish(tile, sums) with this warp's part of tile[16, k] x[8, k]' as an MMA
  // leaves it. `x` has the columns from `first_column` on.
  template <class Finish>
  STRAIT_DEVICE void run(const Staging& x, int first_column, Finish finish) {
    using Sums = const float (&)[2][4];
    if constexpr (Layout::kHasLoneRow) {
      if (x.rows == 1) {
        return run_with([](auto&&... chunk) { Layout::dot_lone_row(chunk...); },
                        LoneRow(x.data - first_column, Layout::kColumns / Bricks::kColumns),
                        [&](int tile, Sums sums) {
                          const float2 two = Layout::finish_lone_row(sums);
                          finish(tile, float4{two.x, 0, two.y, 0});
                        });
      }
    }
    run_with([](auto&&... chunk) { Layout::dot(chunk...); }, StagedRows(x).from(-first_column),
             [&](int tile, Sums sums) { finish(tile, both_sets(sums)); });
  }

 private:
  // What half a multiprocessor gives each of 16 warps.
  static constexpr int kUsualStages = std::clamp(5376 / Layout::kStageBytes, 1, kMaxStages);

  template <class Dot, class Input, class Finish>
  STRAIT_DEVICE void run_with(Dot dot, const Input& x, Finish finish) {
    for (int tile = tiles_.first; tile < tiles_.end; tile += tiles_.step) {
      float sums[2][4] = {};
#pragma unroll 1
      for (int chunk = chunks_.first; chunk < chunks_.end; chunk += chunks_.step) {
        // Narrow codes have no instruction to spare.
        if (Layout::kHasLoneRow && stages_ == kUsualStages) [[likely]] {
          wait_for_copies<kUsualStages - 1>();
        } else {
          wait_for_copies(stages_ - 1);
        }
        __syncwarp();
        dot(static_cast<const std::byte*>(__cvta_shared_to_generic(stage_)),
            x.from(chunk * Layout::kColumns), sums);
        __syncwarp();
        refill();
      }
      finish(tile, sums);
    }
  }

  STRAIT_DEVICE void open_tile() {
    next_chunk_ = chunks_.first;
    if (next_tile_ < tiles_.end) source_ = {matrix_, rows_of_(next_tile_), next_chunk_};
  }

  // Starts the next chunk's copy into the current stage, and moves on to the following stage.
  STRAIT_DEVICE void refill() {
    if (next_tile_ < tiles_.end) {
      source_.fetch(matrix_, target_, CopyOnce{});
      source_.advance(matrix_, chunks_.step);
      next_chunk_ += chunks_.step;
      if (next_chunk_ >= chunks_.end) {
        next_tile_ += tiles_.step;
        open_tile();
      }
    }
    commit_copies();
    const int step = (stage_ == last_stage_ ? 1 - stages_ : 1) * Layout::kStageBytes;
    stage_ += step;
    target_ += step;
  }

  const WeightView& matrix_;
  Strided tiles_;
  Strided chunks_;
  Shared stage_;
  Shared target_;  // the same, for the copies
  int stages_;
  Shared last_stage_;
  RowsOf rows_of_;
  int next_tile_;
  int next_chunk_;
  typename Layout::Source source_;
};

// Brings a tile's weights as far as the L2 cache, where the copy engine can do that. One lane calls
// it.
template <class Layout>
STRAIT_DEVICE void prefetch_tile(const WeightView& matrix, TileRows rows) {
#ifdef STRAIT_HOPPER
  const int bytes = Layout::kHasLoneRow
                        ? ceil_div(matrix.columns, Layout::kColumns) * Layout::kStageBytes / 2
                        : 8 * matrix.row_bytes;
  prefetch_bulk(matrix.data + int64_t{rows.upper >> 3} * bytes, bytes);
  prefetch_bulk(matrix.data + int64_t{rows.lower >> 3} * bytes, bytes);
#endif
}

// Where blocks have few tiles, as few blocks as give none more than it would have in any case.
inline int blocks_for(int tiles, int places) {
  places = std::max(places, 1);
  return tiles >= 4 * places ? places : ceil_div(tiles, ceil_div(tiles, places));
}

// Of a kernel's own arrays.
inline constexpr int kStaticBytes = 1024;

// A block takes half a multiprocessor's shared memory where that gives it two stages, and leaves
// the other half to the next kernel. Two stages are `least` bytes.
inline Rings size_rings(const Gpu& gpu, int warps, int other_bytes, int stage, int least) {
  const auto ring_within = [&](int bytes) {
    return (bytes - kStaticBytes - other_bytes) / warps & ~63;
  };
  int bytes = ring_within(gpu.smaller_half());
  if (bytes < least) bytes = std::max(ring_within(gpu.shared_bytes), round_up(stage, 128));
  return {bytes};
}

}  // namespace strait::cuda
