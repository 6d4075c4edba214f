#pragma once

#include "backend/cuda/device/bit_tricks.cuh"
#include "backend/cuda/device/row_major.cuh"
#include "plan/cuda_packing.h"

namespace strait::cuda {

// FP8: a stage is a panel of 16 rows, and then their scales.
struct Fp8Layout {
  using Panel = RowMajor<1>;
  static constexpr int kPlanes = 1;
  static constexpr int kColumns = Fp8Rows::kBlock;
  static constexpr int kScalesAt = Panel::kBytes;
  static constexpr int kStageBytes = kScalesAt + kPanelRowBytes;
  static constexpr int kScaleLanes = 4;

  // Four lanes copy the scales of a chunk.
  STRAIT_DEVICE static const std::byte* scales_of(const WeightView& matrix, TileRows tile,
                                                  int chunk) {
    const int row = (quad_lane() < 2 ? tile.upper : tile.lower) + quad_lane() % 2 * 4;
    return matrix.data + Fp8Rows{matrix.padded_rows, matrix.columns}.scale_at(row, chunk);
  }

  class Source {
   public:
    Source() = default;

    STRAIT_DEVICE Source(const WeightView& matrix, TileRows tile, int chunk)
        : codes_(matrix, tile, chunk), scales_(scales_of(matrix, tile, chunk)) {}

    template <class Copy>
    STRAIT_DEVICE void fetch(const WeightView& matrix, Shared stage, Copy copy) const {
      codes_.fetch(matrix, stage, copy);
      if (lane_id() < kScaleLanes) copy(stage + kScalesAt + 16 * lane_id(), scales_, true);
    }

    STRAIT_DEVICE void advance(const WeightView& matrix) {
      codes_.advance(matrix);
      scales_ += int64_t{4} * matrix.padded_rows;
    }

   private:
    Panel::Source codes_;
    const std::byte* scales_;
  };

  STRAIT_DEVICE static void decode(const std::byte* stage, int strip, Strip (&planes)[1]) {
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = kPanelWidth * strip + 16 * step + i / 2 * 8 + 2 * quad_lane();
        const float2 pair =
            unpack(widen_fp8(*Panel::at<uint16_t>(stage, quad() + i % 2 * 8, column), kLowBytes));
        const float by = scale(stage + kScalesAt, i % 2);
        planes[0].at[step].at[i] = pack(pair.x * by, pair.y * by);
      }
    }
  }

 private:
  STRAIT_DEVICE static float scale(const std::byte* scales, int half) {
    return reinterpret_cast<const float*>(scales)[8 * half + quad()];
  }
};

}  // namespace strait::cuda
