#pragma once

#include "backend/cuda/device/brick.cuh"
#include "backend/cuda/device/tensor_cores.cuh"
#include "backend/cuda/tiling.h"

namespace strait::cuda {

// Bricks: a stage is the tile's upper brick and then its lower one.
template <Format kFormat>
struct BrickLayout {
  using Share = BrickShare<kFormat>;
  static constexpr int kPlanes = 1;
  static constexpr int kColumns = Bricks::kColumns;
  static constexpr int kHalfBytes = Share::kBytes;
  static constexpr int kStageBytes = 2 * kHalfBytes;

  STRAIT_DEVICE static const std::byte* brick(const WeightView& matrix, unsigned row, int chunk) {
    const unsigned index =
        row / Bricks::kRows * ceil_div<unsigned>(matrix.columns, kColumns) + chunk;
    return matrix.data + uint64_t{index} * kHalfBytes;
  }

  // Half of the warp copies each half of the stage.
  class Source {
   public:
    Source() = default;

    STRAIT_DEVICE Source(const WeightView& matrix, TileRows tile, int chunk)
        : next_(brick(matrix, lane_id() < 16 ? tile.upper : tile.lower, chunk) + in_half()) {}

    template <class Copy>
    STRAIT_DEVICE void fetch(const WeightView&, Shared stage, Copy copy) const {
      const Shared lane_target = stage + lane_id() / 16 * kHalfBytes + in_half();
#pragma unroll
      for (int at = 0; at < kHalfBytes; at += 256) {
        if (at + 256 <= kHalfBytes || at + in_half() < kHalfBytes)
          copy(lane_target + at, next_ + at, true);
      }
    }

    STRAIT_DEVICE void advance(const WeightView&) { next_ += kHalfBytes; }

   private:
    STRAIT_DEVICE static int in_half() { return lane_id() % 16 * 16; }

    const std::byte* next_;
  };

  // Each lane of a quad works out the factors of one row's 32 columns, and passes them on.
  STRAIT_DEVICE static void decode(const std::byte* stage, int strip, Strip (&planes)[1]) {
    constexpr int kStepsAFactor = Share::kScaleColumns == 16 ? 1 : 2;
    const Share halves[] = {Share(stage), Share(stage + kHalfBytes)};
    const Share own(stage + quad_lane() % 2 * kHalfBytes);
    const unsigned column = kPanelWidth * strip + quad_lane() / 2 * 32;
    const uint32_t own_factors[] = {own.factors(column), own.factors(column + 16)};
    uint32_t factors[2];
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < 2 && step % kStepsAFactor == 0)
          factors[i] = __shfl_sync(kAllLanes, own_factors[step % 2], step / 2 * 2 + i, 4);
        planes[0].at[step].at[i] =
            halves[i % 2].quick_weights(8 * strip + 2 * step + i / 2, factors[i % 2]);
      }
    }
  }
};

}  // namespace strait::cuda
