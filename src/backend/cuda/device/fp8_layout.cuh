#pragma once

#include "backend/cuda/device/staged_rows.cuh"
#include "backend/cuda/device/tiling.cuh"

namespace strait::cuda {

// FP8: a stage is a panel of 16 rows, and then their scales.
struct Fp8Layout {
  static constexpr int kPlanes = 1;
  static constexpr int kColumns = Fp8Rows::kBlock;
  static constexpr bool kHasLoneRow = false;
  static constexpr int kScalesAt = 16 * kPanelRowBytes;
  static constexpr int kStageBytes = kScalesAt + 16 * sizeof(float);

  class Source {
   public:
    Source() = default;

    STRAIT_DEVICE Source(const WeightView& matrix, TileRows tile, int chunk) {
      const Fp8Rows rows{matrix.padded_rows, matrix.columns};
      upper_ = matrix.data + rows.code_at(tile.upper + row(), chunk * kColumns + 16 * piece());
      to_lower_ = (tile.lower - tile.upper) * rows.stride();
      scales_ = matrix.data +
                rows.scale_at((piece() < 2 ? tile.upper : tile.lower) + 4 * (piece() % 2), chunk);
    }

    STRAIT_DEVICE static int lane_offset() { return panel_piece(0, row(), piece()); }

    template <class Copy>
    STRAIT_DEVICE void fetch(const WeightView& matrix, Shared lane_target, Copy copy) const {
#pragma unroll
      for (int first = 0; first < 8; first += 4) {
        const Shared target =
            lane_target + (panel_piece(0, row() + first, piece()) - lane_offset());
        const std::byte* source = upper_ + first * round_up(matrix.columns, kColumns);
        copy(target, source, true);
        copy(target + 8 * kPanelRowBytes, source + to_lower_, true);
      }
      if (lane_id() < 4) copy(lane_target + kScalesAt, scales_, true);
    }

    STRAIT_DEVICE void advance(const WeightView& matrix, int chunks) {
      upper_ += chunks * kColumns;
      scales_ += int64_t{4} * chunks * matrix.padded_rows;
    }

   private:
    STRAIT_DEVICE static int piece() { return threadIdx.x % 8; }
    STRAIT_DEVICE static int row() { return threadIdx.x % kWarp / 8; }

    const std::byte* upper_;
    const std::byte* scales_;
    int to_lower_;
  };

  STRAIT_DEVICE static float scale(const std::byte* stage, int half) {
    return reinterpret_cast<const float*>(stage + kScalesAt)[8 * half + quad()];
  }

  STRAIT_DEVICE static void dot(const std::byte* stage, StagedRows x, float (&sums)[2][4]) {
    float products[2][4] = {};
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step)
      x.multiply(products[step % 2], codes(stage, step), step);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[0][i] += (products[0][i] + products[1][i]) * scale(stage, i / 2);
  }

  STRAIT_DEVICE static void decode(const std::byte* stage, int strip, Strip (&planes)[1]) {
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      const Fragment exact = codes(stage, kPanelSteps * strip + step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack(exact.at[i]);
        planes[0].at[step].at[i] = pack(pair.x * scale(stage, i % 2), pair.y * scale(stage, i % 2));
      }
    }
  }

 private:
  STRAIT_DEVICE static Fragment codes(const std::byte* stage, int step) {
    const auto* pairs =
        reinterpret_cast<const uint16_t*>(stage + panel_piece(0, quad(), step)) + quad_lane();
    Fragment widened;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      widened.at[i] = widen_fp8(pairs[i % 2 * 4 * kPanelRowBytes + i / 2 * 4], kLowBytes);
    return widened;
  }
};

}  // namespace strait::cuda
