#pragma once

#include "backend/cuda/device/staged_rows.cuh"
#include "backend/cuda/device/tiling.cuh"

namespace strait::cuda {

// Row-major floats. F16 and F32 reach the tensor cores as sums of bf16 planes, which is exact.
template <class T, int kPlaneCount>
struct FloatLayout {
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kColumns = kPanelWidth;
  static_assert(kColumns == kCudaFloatColumns);
  static constexpr bool kHasLoneRow = false;
  static constexpr int kRowBytes = kPanelWidth * sizeof(T);
  static constexpr int kStageBytes = 16 * kRowBytes;

  class Source {
   public:
    Source() = default;

    STRAIT_DEVICE Source(const WeightView& matrix, TileRows tile, int chunk)
        : column_(chunk * kColumns + piece() * (16 / static_cast<int>(sizeof(T)))),
          upper_(reinterpret_cast<const T*>(matrix.data) +
                 int64_t{tile.upper + row()} * matrix.columns + column_),
          to_lower_((tile.lower - tile.upper) * matrix.columns) {}

    // Where in a stage the lane's first piece goes.
    STRAIT_DEVICE static int lane_offset() { return offset(row(), piece()); }

    template <class Copy>
    STRAIT_DEVICE void fetch(const WeightView& matrix, Shared lane_target, Copy copy) const {
#pragma unroll
      for (int first = 0; first < 8; first += kWarp / kLanesARow) {
        // Rows further down swizzle the piece differently.
        const Shared target = (lane_target ^ (first << 4)) + first * kRowBytes;
        const T* source = upper_ + first * matrix.columns;
        copy(target, source, column_ < matrix.columns);
        copy(target + 8 * kRowBytes, source + to_lower_, column_ < matrix.columns);
      }
    }

    STRAIT_DEVICE void advance(const WeightView&, int chunks) {
      column_ += chunks * kColumns;
      upper_ += chunks * kColumns;
    }

   private:
    static constexpr int kLanesARow = kRowBytes / 16;
    STRAIT_DEVICE static int piece() { return lane_id() % kLanesARow; }
    STRAIT_DEVICE static int row() { return lane_id() / kLanesARow; }

    int column_;
    const T* upper_;
    int to_lower_;
  };

  STRAIT_DEVICE static void dot(const std::byte* stage, StagedRows x, float (&sums)[2][4]) {
    Strip planes[kPlanes];
    decode(stage, 0, planes);
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
      for (const Strip& plane : planes) x.multiply(sums[step % 2], plane.at[step], step);
    }
  }

  STRAIT_DEVICE static void decode(const std::byte* stage, int /*strip*/,
                                   Strip (&planes)[kPlanes]) {
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      if constexpr (kPlanes == 1) {
        planes[0].at[step] = load_down(shared_address(stage), 0, step);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int byte = (16 * step + i / 2 * 8 + 2 * quad_lane()) * sizeof(T);
          const T* pair =
              reinterpret_cast<const T*>(stage + offset(quad() + i % 2 * 8, byte / 16) + byte % 16);
          float2 rest = {pair[0], pair[1]};
#pragma unroll
          for (Strip& plane : planes) {
            const uint32_t part = plane.at[step].at[i] = pack(rest.x, rest.y);
            rest = {rest.x - unpack(part).x, rest.y - unpack(part).y};
          }
        }
      }
    }
  }

 private:
  STRAIT_DEVICE static int offset(int row, int piece) {
    return row * kRowBytes + ((piece ^ (row % 8)) << 4);
  }
};

}  // namespace strait::cuda
