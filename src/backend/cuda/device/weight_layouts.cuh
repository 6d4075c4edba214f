#pragma once

#include "backend/cuda/device/tensor_cores.cuh"

// How a warp brings a tile of 16 weight rows by 64 columns (a chunk) through shared memory to the
// tensor cores. Every matrix kernel is a template over these layouts.
namespace strait::cuda {

// A tile is two runs of eight rows, so that it can hold gate rows above their up rows.
struct TileRows {
  int64_t upper;
  int64_t lower;
};

// The tiles of one group of a matrix, whose first 2 * `gated` rows are gates and then ups.
struct Tiling {
  int rows;
  int gated;

  STRAIT_PORTABLE int tiles() const { return ceil_div(rows, 16); }
  STRAIT_DEVICE bool is_gated(int tile) const { return 8 * tile < gated; }

  // Past the end it repeats the last rows.
  STRAIT_DEVICE TileRows rows_of(int tile, int group = 0) const {
    const int64_t first = int64_t{group} * rows;
    if (is_gated(tile)) return {first + 8 * tile, first + 8 * tile + gated};
    const int last = round_up(rows, 8) - 8;
    return {first + min(16 * tile, last), first + min(16 * tile + 8, last)};
  }
};

// Row-major floats. F16 and F32 reach the tensor cores as sums of bf16 planes, which is exact.
template <class T, int kPlaneCount>
struct FloatLayout {
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kRowBytes = kPanelWidth * sizeof(T);
  static constexpr int kStageBytes = 16 * kRowBytes;

  STRAIT_DEVICE static void fetch(Shared stage, const WeightView& matrix, TileRows tile,
                                  int chunk) {
    constexpr int kLanesARow = kRowBytes / 16;
    const int piece = lane_id() % kLanesARow;
    const int column = chunk * kPanelWidth + piece * (16 / static_cast<int>(sizeof(T)));
    const T* start = reinterpret_cast<const T*>(matrix.data) + column;
    const bool valid = column < matrix.columns;
#pragma unroll
    for (int first = 0; first < 8; first += kWarp / kLanesARow) {
      const int row = first + lane_id() / kLanesARow;
      copy_async(stage + offset(row, piece), start + (tile.upper + row) * matrix.columns, valid);
      copy_async(stage + offset(row + 8, piece), start + (tile.lower + row) * matrix.columns,
                 valid);
    }
  }

  STRAIT_DEVICE static void decode(const std::byte* stage, Strip (&planes)[kPlanes]) {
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

#pragma nv_exec_check_disable
template <class Visit>
STRAIT_PORTABLE __forceinline__ void with_layout(const WeightView& matrix, Visit visit) {
  if (matrix.dtype == DType::kBF16) {
    visit(FloatLayout<__nv_bfloat16, 1>{});
  } else if (matrix.dtype == DType::kF16) {
    visit(FloatLayout<__half, 2>{});
  } else {
    visit(FloatLayout<float, 3>{});
  }
}

inline int stage_bytes(const WeightView& matrix) {
  int bytes = 0;
  with_layout(matrix, [&](auto layout) { bytes = layout.kStageBytes; });
  return bytes;
}

}  // namespace strait::cuda
