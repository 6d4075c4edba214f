#pragma once

#include "backend/cuda/device/weight_layouts.cuh"

namespace strait::cuda {

// Some of the integers from `first` up to `end`.
struct Strided {
  int first;
  int end;
  int step;
};

// Each warp's buffers for weights, at the start of the block's shared memory.
struct Rings {
  int bytes;  // of one, a multiple of 256

  STRAIT_DEVICE std::byte* mine() const { return shared_memory() + warp_id() * bytes; }
};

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
        stage_(opaque(shared_address(rings.mine()))),
        target_(opaque(stage_ + Layout::Source::lane_offset())),
        stages_(min(rings.bytes / Layout::kStageBytes, kMaxStages)),
        last_stage_(stage_ + (stages_ - 1) * Layout::kStageBytes),
        rows_of_(rows_of),
        next_tile_(chunks.first < chunks.end ? tiles.first : tiles.end) {
    open_tile();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) refill();
  }

  // For each tile calls begin(tile), then finish(tile, sums) with this warp's part of
  // tile[16, k] x[8, k]' as an MMA leaves it. `x` has been staged `width` wide, through
  // LoneRow::staged().
  template <class Begin, class Finish>
  STRAIT_DEVICE void run(const Act* x, int width, int rows, Begin begin, Finish finish) {
    using Sums = const float (&)[2][4];
    if constexpr (Layout::kHasLoneRow) {
      if (rows == 1) {
        return run_with([](auto&&... chunk) { Layout::dot_lone_row(chunk...); },
                        LoneRow(x, Layout::kColumns / Bricks::kColumns), begin,
                        [&](int tile, Sums sums) {
                          const float2 two = Layout::finish_lone_row(sums);
                          finish(tile, float4{two.x, 0, two.y, 0});
                        });
      }
    }
    run_with([](auto&&... chunk) { Layout::dot(chunk...); }, StagedRows(x, rows, width), begin,
             [&](int tile, Sums sums) {
               finish(tile, float4{sums[0][0] + sums[1][0], sums[0][1] + sums[1][1],
                                   sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]});
             });
  }

 private:
  // What half a multiprocessor gives each of 16 warps.
  static constexpr int kUsualStages = std::clamp(5888 / Layout::kStageBytes, 1, kMaxStages);

  template <class Dot, class Input, class Begin, class Finish>
  STRAIT_DEVICE void run_with(Dot dot, const Input& x, Begin begin, Finish finish) {
    for (int tile = tiles_.first; tile < tiles_.end; tile += tiles_.step) {
      begin(tile);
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
  Shared target_;  // of this lane's copies
  int stages_;
  Shared last_stage_;
  RowsOf rows_of_;
  int next_tile_;
  int next_chunk_;
  typename Layout::Source source_;
};

// Where blocks have few tiles, as few blocks as give none more than it would have in any case.
inline int blocks_for(int tiles, int places) {
  places = std::max(places, 1);
  return tiles >= 8 * places ? places : ceil_div(tiles, ceil_div(tiles, places));
}

// A block takes half a multiprocessor's shared memory where that gives it two stages, and leaves
// the other half to the next kernel.
inline Rings size_rings(const Gpu& gpu, int warps, int other_bytes, int stage) {
  const auto stages_within = [&](int bytes) {
    return ((bytes - 1024 - other_bytes) / warps & ~255) / stage;
  };
  const int stages =
      std::max(stages_within(gpu.shared_bytes / 2), std::min(stages_within(gpu.shared_bytes), 2));
  return {round_up(stage * std::clamp(stages, 1, kMaxStages), 256)};
}

}  // namespace strait::cuda
