#pragma once

#include "backend/cuda/device/staged_rows.cuh"
#include "backend/cuda/device/weight_layouts.cuh"

namespace strait::cuda {

// Sixteen rows of a matrix, from a column that starts one of its chunks on. None if `columns` is 0.
struct MatrixPart {
  const WeightView& matrix;
  TileRows rows;
  int first_column;
  int columns;
};

// A warp's kCudaHeldColumns of one part after another, as bf16 in registers. A product is then
// little more than its MMAs. The next part waits in shared memory. kPlain means that all matrices
// are bf16; other weights are rounded to it.
template <bool kPlain>
class HeldTile {
  using Plain = FloatLayout<Act, 1>;

 public:
  static constexpr int kStrips = kCudaHeldColumns / kPanelWidth;
  static constexpr int kBytes = kStrips * Plain::kStageBytes;

  // `room` has kBytes, and unless kPlain a stage of the matrices' layouts too. The warp takes the
  // part from `first_strip` on.
  STRAIT_DEVICE HeldTile(std::byte* room, const MatrixPart& part, int first_strip)
      : room_(room), target_(opaque(shared_address(room))) {
    if constexpr (!kPlain) prefetch(part, first_strip);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) request(part, first_strip, i);
  }

  // Takes the part that waits, and asks for the next. Earlier groups of copies have then arrived
  // too.
  STRAIT_DEVICE void move_on(const MatrixPart& next) {
    if constexpr (!kPlain) prefetch(next, 0);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      wait_for_copies<kStrips - 1>();
      __syncwarp();
      take(i);
      __syncwarp();
      request(next, 0, i);
    }
  }

  STRAIT_DEVICE void take_last() {
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStrips; ++i) take(i);
  }

  // As an MMA leaves it. `x` must be zero past the part's end.
  STRAIT_DEVICE float4 times(const Staging& x, int first_column) const {
    const Shared columns = x.lane_address(first_column);
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < kStrips * kPanelSteps; step += 2) {
      const Fragment two = load_blocks(columns + 32 * step);
      const Strip& strip = strips_[step / kPanelSteps][0];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        mma(sums[i], strip.at[step % kPanelSteps + i], two.at[2 * i], two.at[2 * i + 1]);
    }
    return both_sets(sums);
  }

 private:
  STRAIT_DEVICE void take(int i) { Plain::decode(room_ + i * Plain::kStageBytes, 0, strips_[i]); }

  STRAIT_DEVICE void request(const MatrixPart& part, int first_strip, int i) {
    if constexpr (kPlain) {
      const int column = (first_strip + i) * kPanelWidth;
      const Plain::Source source(part.matrix, part.rows,
                                 (part.first_column + column) / kPanelWidth);
      source.fetch(part.matrix, target_ + i * Plain::kStageBytes,
                   [&](Shared to, const void* from, bool valid) {
                     CopyOnce{}(to, from, valid && column < part.columns);
                   });
    } else {
      decode(part.matrix, part.rows, part.first_column + (first_strip + i) * kPanelWidth,
             (first_strip + i) * kPanelWidth < part.columns, i, room_);
    }
    commit_copies();
  }

  // Decoding waits for one chunk after another, so those had better be in the L2 cache.
  __device__ __noinline__ static void prefetch(MatrixPart part, int first_strip) {
    const int end = min((first_strip + kStrips) * kPanelWidth, part.columns);
    with_layout(part.matrix, [&]<class Layout>(Layout) {
#pragma unroll 1
      for (int column = first_strip * kPanelWidth & -Layout::kColumns; column < end;
           column += Layout::kColumns) {
        typename Layout::Source(part.matrix, part.rows,
                                (part.first_column + column) / Layout::kColumns)
            .fetch(part.matrix, 0, [](Shared, const void* from, bool valid) {
              if (valid) prefetch_line(from);
            });
      }
    });
  }

  // Puts the strip at `column`, or zeros, where a bf16 matrix's i-th would have been copied.
  __device__ __noinline__ static void decode(const WeightView& matrix, TileRows rows, int column,
                                             bool exists, int i, std::byte* room) {
    Strip strip{};
    if (exists) {
      with_layout(matrix, [&]<class Layout>(Layout) {
        const bool starts_chunk = column % Layout::kColumns == 0;
        if (starts_chunk || i == 0) {
          __syncwarp();
          typename Layout::Source(matrix, rows, column / Layout::kColumns)
              .fetch(matrix, shared_address(room + kBytes), Copy{});
          commit_copies();
          wait_for_copies<0>();
          __syncwarp();
        }
        Strip planes[Layout::kPlanes];
        starts_chunk ? Layout::decode(room + kBytes, 0, planes)
                     : Layout::decode(room + kBytes, 1, planes);
        strip = planes[0];
      });
    }
    const Shared slot = shared_address(room) + i * Plain::kStageBytes;
#pragma unroll
    for (int n = 0; n < 4 * kPanelSteps; ++n) {
      const Shared at =
          Plain::Panel::address(slot, quad() + n % 2 * 8, n / 2 * 16 + 4 * quad_lane());
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(at), "r"(strip.at[n / 4].at[n % 4]) : "memory");
    }
  }

  std::byte* room_;
  Shared target_;  // the same, for the copies
  Strip strips_[kStrips][1];
};

}  // namespace strait::cuda
