#pragma once

#include "backend/cuda/device/weight_stream.cuh"

namespace strait::cuda {

#ifdef STRAIT_HOPPER

// Outside the templates, each of whose instances would get its own.
STRAIT_DEVICE auto& stream_barriers() {
  __shared__ Barrier full_and_empty[2][kMaxStages];
  return full_and_empty;
}

// A WeightStream for a whole block, through Hopper's copy engine. That can take in three times a
// multiprocessor's share of the memory's rate, but starts only one copy in 25 ns. So an item has a
// chunk for each warp: all their upper halves, and then the lower ones. The warps take turns to ask
// for the items, since one alone could not keep up.
template <class Layout, class RowsOf>
class BlockStream {
 public:
  STRAIT_DEVICE BlockStream(Layout, const MappedMatrix& matrix, Strided tiles, Strided chunks,
                            Rings rings, RowsOf rows_of)
      : matrix_(matrix),
        tiles_(tiles),
        chunks_{chunks.first - warp_, chunks.end, matrix.box_chunks},
        stages_(min(quotient(rings.bytes * kMostStreams, chunks_.step * kChunkBytes), kMaxStages)),
        rows_of_(rows_of),
        mine_(kMostStreams - 1 - warp_) {
    // A long queue at the memory would hold up the loads and stores of the kernel before.
    if (const int stage = mine_; stage < stages_) {
      request(stage, [&] {
        if (rings.paced && stage > 0) stream_barriers()[0][stage - 1].await(0);
      });
    }
  }

  template <class Finish>
  STRAIT_DEVICE void run(const Staging& x, int first_column, Finish finish) {
    const StagedRows columns = StagedRows(x).from(warp_ * Layout::kColumns - first_column);
    const Shared rows = Layout::Panel::lane_address(
        shared_address(shared_memory()) + warp_ * kHalfBytes, chunks_.step * kHalfBytes);
    const int end = warp_ < chunks_.step ? chunks_.end - warp_ : 0;
    int stage = 0;
    int lap = 0;
    int successor = stages_;  // the item that takes the stage next
    for (int tile = tiles_.first; tile < tiles_.end; tile += tiles_.step) {
      float sums[2][4] = {};
#pragma unroll 1
      for (int chunk = chunks_.first; chunk < chunks_.end; chunk += chunks_.step) {
        stream_barriers()[0][stage].await(lap);
        if (chunk < end) {
          Layout::dot_at(rows + codes_at(stage),
                         shared_memory() + scales_at(stage) + warp_ * kScaleBytes,
                         columns.from(chunk * Layout::kColumns), sums);
        }
        __syncwarp();
        Barrier& empty = stream_barriers()[1][stage];
        if (lane_id() == 0) empty.arrive();
        if (successor++ == mine_) request(stage, [&] { empty.await(lap); });
        if (++stage == stages_) stage = 0, ++lap;
      }
      finish(tile, both_sets(sums));
    }
  }

 private:
  static constexpr bool kScaled = std::is_base_of_v<Fp8Layout, Layout>;
  static constexpr int kHalfBytes = Layout::Panel::kHalfBytes;
  static constexpr int kScaleBytes = kScaled ? 16 * sizeof(float) : 0;
  static constexpr int kChunkBytes = 2 * kHalfBytes + kScaleBytes;

  STRAIT_DEVICE int codes_at(int stage) const { return stage * chunks_.step * 2 * kHalfBytes; }
  STRAIT_DEVICE int scales_at(int stage) const {
    return codes_at(stages_) + stage * chunks_.step * kScaleBytes;
  }

  // Asks for item `mine_`, if there is one.
  template <class AwaitRoom>
  STRAIT_DEVICE void request(int stage, AwaitRoom await_room) {
    const int of_a_tile = quotient(chunks_.end - chunks_.first + chunks_.step - 1, chunks_.step);
    const int turn = quotient(mine_, of_a_tile);
    const int tile = tiles_.first + turn * tiles_.step;
    const int chunk = chunks_.first + (mine_ - turn * of_a_tile) * chunks_.step;
    mine_ += kMostStreams;
    if (tile >= tiles_.end) return;
    const TileRows rows = rows_of_(tile);
    const Shared start = shared_address(shared_memory());
    const int half = chunks_.step * kHalfBytes;
    Barrier& full = stream_barriers()[0][stage];
    await_room();
    if (elect_lane()) {
      full.arrive_expecting(2 * half);
      copy_box(start + codes_at(stage), matrix_.map, rows.upper, chunk, kReadOnce, full);
      copy_box(start + codes_at(stage) + half, matrix_.map, rows.lower, chunk, kReadOnce, full);
    }
    if constexpr (kScaled) {
#pragma unroll
      for (int first = 0; first < kMostStreams; first += 8) {
        if (first + quad() >= min(chunks_.step, chunks_.end - chunk)) continue;
        copy_async(start + scales_at(stage) + first * kScaleBytes + 16 * lane_id(),
                   Fp8Layout::scales_of(matrix_, rows, chunk + first + quad()), true);
      }
      full.arrive_after_copies();
    }
  }

  int warp_ = warp_id();
  const MappedMatrix& matrix_;
  Strided tiles_;
  Strided chunks_;
  int stages_;
  RowsOf rows_of_;
  int mine_;  // the next item that this warp asks for
};

template <class Layout>
inline constexpr bool kStreamsByBlock =
    !Layout::kHasLoneRow && Layout::kPlanes == 1 && requires { typename Layout::Panel; };

#endif

// The whole block calls it some time before stream_for_block().
template <class Layout>
STRAIT_DEVICE void prepare_stream(const MappedMatrix& matrix) {
#ifdef STRAIT_HOPPER
  if constexpr (kStreamsByBlock<Layout>) {
    if (threadIdx.x < kMaxStages) {
      if (threadIdx.x == 0) prefetch_map(matrix.map);
      stream_barriers()[0][threadIdx.x].open(std::is_base_of_v<Fp8Layout, Layout> ? 1 + kWarp : 1);
      stream_barriers()[1][threadIdx.x].open(kMostStreams);
      fence_for_engines();
    }
    __syncthreads();
  }
#endif
}

// The best stream for a block of kMostStreams warps, all of which must call this.
template <class Layout, class RowsOf>
STRAIT_DEVICE auto stream_for_block(Layout layout, const MappedMatrix& matrix, Strided tiles,
                                    Strided chunks, Rings rings, RowsOf rows_of) {
#ifdef STRAIT_HOPPER
  if constexpr (kStreamsByBlock<Layout>)
    return BlockStream(layout, matrix, tiles, chunks, rings, rows_of);
  else
#endif
    return WeightStream(layout, matrix, tiles, chunks, rings, rows_of);
}

// Describes the matrix for products over so many of its columns.
inline MappedMatrix map_for_block(const Call& call, const WeightView& matrix, int columns) {
  const int chunks =
      ceil_div<int64_t>(int64_t{matrix.row_bytes} * columns / matrix.columns, kPanelRowBytes);
  return map_matrix(call, matrix, 8,
                    chunks > 0 ? ceil_div(chunks, ceil_div(chunks, kMostStreams)) : 0);
}

// What two stages take of each warp's ring.
inline int two_stages(const MappedMatrix& matrix, int stage) {
  if (matrix.box_chunks == 0) return round_up(2 * stage, 128);
  const int chunk = 16 * (kCudaChunkBytes + (is_fp8(matrix.format) ? sizeof(float) : 0));
  return 2 * chunk * matrix.box_chunks / kMostStreams;
}

}  // namespace strait::cuda
