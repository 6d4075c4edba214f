#pragma once

#include "backend/cuda/device/weight_layouts.cuh"

namespace strait::cuda {

// Some of the integers from `first` up to `end`.
struct Strided {
  int first;
  int end;
  int step;
};

// Up to eight rows of activations, padded with zeros to whole chunks, in shared memory.
struct StagedRows {
  Shared lane_address;

  // Elements from row to row; the extra piece spreads the rows over the banks.
  STRAIT_PORTABLE static int stride(int width) { return padded(width) + kPiece; }
  STRAIT_PORTABLE static int padded(int width) { return round_up(width, Bricks::kColumns); }

  STRAIT_DEVICE StagedRows(const Act* data, int rows, int width)
      : lane_address(shared_address(data + min(lane_id() % 8, rows - 1) * stride(width) +
                                    lane_id() / 8 * kPiece)) {}

  // The right operands from this column on, 32 columns in each.
  template <int kCount>
  STRAIT_DEVICE void load(int column, Fragment (&x)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = load_blocks(lane_address + 2 * (column + 32 * i));
  }
};

// One warp's share of a matrix-vector product: the same chunks of each of a series of tiles, read
// through a ring of its own. It needs no input to start, so it fills the ring before the kernel
// waits for its predecessor, and it runs on from tile to tile without a gap.
template <class RowsOf>
class WeightStream {
 public:
  // rows_of(tile) gives its TileRows.
  STRAIT_DEVICE WeightStream(const WeightView& matrix, Strided tiles, Strided chunks,
                             std::byte* ring, int ring_bytes, RowsOf rows_of)
      : matrix_(matrix),
        tiles_(tiles),
        chunks_(chunks),
        ring_(ring),
        rows_of_(rows_of),
        next_tile_(chunks.first < chunks.end ? tiles.first : tiles.end),
        next_chunk_(chunks.first) {
    if (next_tile_ < tiles_.end) next_rows_ = rows_of_(next_tile_);
    with_layout(matrix_, [&](auto layout) {
      stages_ = min(ring_bytes / layout.kStageBytes, kMaxStages);

#pragma unroll 1
      for (int stage = 0; stage < stages_; ++stage) fetch(layout, stage);
    });
  }

  // For each tile calls begin(tile), then finish(tile, sums) with this warp's part of
  // tile[16, k] x[8, k]' as an MMA leaves it.
  template <class Input, class Begin, class Finish>
  STRAIT_DEVICE void run(const Input& x, Begin begin, Finish finish) {
    int stage = 0;
    for (int tile = tiles_.first; tile < tiles_.end; tile += tiles_.step) {
      begin(tile);
      float sums[2][4] = {};
      with_layout(matrix_, [&](auto layout) {
#pragma unroll 1
        for (int chunk = chunks_.first; chunk < chunks_.end; chunk += chunks_.step) {
          Fragment operands[layout.kColumns / 32];
          x.load(chunk * layout.kColumns, operands);
          wait_for_copies(stages_ - 1);
          __syncwarp();
          layout.dot(ring_ + stage * layout.kStageBytes, operands, sums);
          __syncwarp();
          fetch(layout, stage);
          stage = stage + 1 == stages_ ? 0 : stage + 1;
        }
      });
      finish(tile, float4{sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2],
                          sums[0][3] + sums[1][3]});
    }
  }

 private:
  template <class Layout>
  STRAIT_DEVICE void fetch(Layout, int stage) {
    if (next_tile_ < tiles_.end) {
      Layout::fetch(shared_address(ring_) + stage * Layout::kStageBytes, matrix_, next_rows_,
                    next_chunk_);
      next_chunk_ += chunks_.step;
      if (next_chunk_ >= chunks_.end) {
        next_chunk_ = chunks_.first;
        next_tile_ += tiles_.step;
        if (next_tile_ < tiles_.end) next_rows_ = rows_of_(next_tile_);
      }
    }
    commit_copies();
  }

  WeightView matrix_;
  Strided tiles_;
  Strided chunks_;
  std::byte* ring_;
  RowsOf rows_of_;
  int stages_ = 0;
  int next_tile_;
  int next_chunk_;
  TileRows next_rows_{};
};

// The bytes of each warp's ring. A block takes half a multiprocessor's shared memory where that is
// enough, and leaves the other half to the next kernel.
inline int ring_bytes(const Gpu& gpu, int warps, int other_bytes, int stage) {
  const int half = (gpu.shared_bytes / 2 - 1024 - other_bytes) / warps / stage;
  const int whole = (gpu.shared_bytes - 1024 - other_bytes) / warps / stage;
  return stage * std::clamp(std::max(half, std::min(whole, 2)), 1, kMaxStages);
}

}  // namespace strait::cuda
