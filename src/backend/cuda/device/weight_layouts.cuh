#pragma once

#include <utility>

#include "backend/cuda/device/brick.cuh"
#include "backend/cuda/device/tensor_cores.cuh"

// How a warp brings a chunk of a tile, 16 weight rows by kColumns, through shared memory to the
// tensor cores. Every matrix kernel is a template over these layouts, which offer:
//   fetch()   starts the copy of a chunk into a stage;
//   dot()     adds its product with up to eight rows to two sets of sums, changing no weight;
//   decode()  gives 64 of its columns as bf16, for products with many rows.
namespace strait::cuda {

// A tile is two runs of eight rows, so that it can hold gate rows above their up rows.
struct TileRows {
  int upper;
  int lower;
};

// The tiles of one group of a matrix, whose first 2 * `gated` rows are gates and then ups.
struct Tiling {
  int rows;
  int gated;

  STRAIT_PORTABLE int tiles() const { return ceil_div(rows, 16); }
  STRAIT_DEVICE bool is_gated(int tile) const { return 8 * tile < gated; }

  // Past the end it repeats the last rows.
  STRAIT_DEVICE TileRows rows_of(int tile, int group = 0) const {
    const int first = group * rows;
    if (is_gated(tile)) return {first + 8 * tile, first + 8 * tile + gated};
    const int last = round_up(rows, 8) - 8;
    return {first + min(16 * tile, last), first + min(16 * tile + 8, last)};
  }
};

// Each of `x` has the right operands of two steps of 16 columns.
STRAIT_DEVICE void mma_step(float (&sums)[4], const Fragment& a, const Fragment* x, int step) {
  mma(sums, a, x[step / 2].at[step % 2 * 2], x[step / 2].at[step % 2 * 2 + 1]);
}

// Row-major floats. F16 and F32 reach the tensor cores as sums of bf16 planes, which is exact.
template <class T, int kPlaneCount>
struct FloatLayout {
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kColumns = kPanelWidth;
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
      copy_async(stage + offset(row, piece), start + int64_t{tile.upper + row} * matrix.columns,
                 valid);
      copy_async(stage + offset(row + 8, piece), start + int64_t{tile.lower + row} * matrix.columns,
                 valid);
    }
  }

  STRAIT_DEVICE static void dot(const std::byte* stage, const Fragment (&x)[2],
                                float (&sums)[2][4]) {
    Strip planes[kPlanes];
    decode(stage, 0, planes);
#pragma unroll
    for (const Strip& plane : planes) {
#pragma unroll
      for (int step = 0; step < kPanelSteps; ++step)
        mma_step(sums[step % 2], plane.at[step], x, step);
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

// Quantised weights: a stage is the tile's upper brick and then its lower one.
template <Format kFormat>
struct BrickLayout {
  using Share = BrickShare<kFormat>;
  static constexpr int kPlanes = 1;
  static constexpr int kColumns = Bricks::kColumns;
  static constexpr int kStageBytes = 2 * Share::kBytes;

  STRAIT_DEVICE static const std::byte* brick(const WeightView& matrix, unsigned row, int chunk) {
    const unsigned index =
        row / Bricks::kRows * ceil_div<unsigned>(matrix.columns, kColumns) + chunk;
    return matrix.data + uint64_t{index} * Share::kBytes;
  }

  // Half of the warp copies each brick.
  STRAIT_DEVICE static void fetch(Shared stage, const WeightView& matrix, TileRows tile,
                                  int chunk) {
    const bool lower = lane_id() >= 16;
    const int mine = lane_id() % 16 * 16;
    const std::byte* source = brick(matrix, lower ? tile.lower : tile.upper, chunk) + mine;
    const Shared target = stage + (lower ? Share::kBytes : 0) + mine;
#pragma unroll
    for (int at = 0; at < Share::kBytes; at += 256) {
      if (at + 256 <= Share::kBytes || at + mine < Share::kBytes)
        copy_async(target + at, source + at, true);
    }
  }

  // The tensor cores take the codes, and each run's scale multiplies its sum.
  STRAIT_DEVICE static void dot(const std::byte* stage, const Fragment (&x)[4],
                                float (&sums)[2][4]) {
    constexpr uint32_t kOnes = twice(0x3F80);
    const Share halves[] = {Share(stage), Share(stage + Share::kBytes)};
#pragma unroll
    for (int column = 0; column < kColumns; column += Share::kScaleColumns) {
      float products[4] = {};
      float inputs[4] = {};
#pragma unroll
      for (int step = column / 16; step < (column + Share::kScaleColumns) / 16; ++step) {
        mma_step(products,
                 {halves[0].pair(2 * step), halves[1].pair(2 * step), halves[0].pair(2 * step + 1),
                  halves[1].pair(2 * step + 1)},
                 x, step);
        if constexpr (Share::kHasOffsets) mma_step(inputs, {kOnes, kOnes, kOnes, kOnes}, x, step);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[0][i] += products[i] * halves[i / 2].scale(column);
        if constexpr (Share::kHasOffsets) sums[0][i] += inputs[i] * halves[i / 2].offset(column);
      }
    }
  }

  STRAIT_DEVICE static void decode(const std::byte* stage, int strip, Strip (&planes)[1]) {
    const Share halves[] = {Share(stage), Share(stage + Share::kBytes)};
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        planes[0].at[step].at[i] = halves[i % 2].weights(8 * strip + 2 * step + i / 2);
    }
  }
};

#pragma nv_exec_check_disable
template <int kFirst, int kEnd, class Visit>
STRAIT_PORTABLE __forceinline__ void with_bricks(int format, Visit& visit) {
  if constexpr (kFirst + 1 == kEnd) {
    visit(BrickLayout<static_cast<Format>(kFirst)>{});
  } else if (constexpr int kMiddle = (kFirst + kEnd) / 2; format < kMiddle) {
    with_bricks<kFirst, kMiddle>(format, visit);
  } else {
    with_bricks<kMiddle, kEnd>(format, visit);
  }
}

inline constexpr int kFormatCount = kFormats.size();

#pragma nv_exec_check_disable
template <class Visit>
STRAIT_PORTABLE __forceinline__ void with_layout(const WeightView& matrix, Visit visit) {
  if (matrix.format != Format::kFloat) {
    // The two FP8 formats have the same bricks.
    static_assert(static_cast<int>(Format::kFp8) == 1 && static_cast<int>(Format::kFp8Block) == 2);
    with_bricks<2, kFormatCount>(static_cast<int>(matrix.format), visit);
  } else if (matrix.dtype == DType::kBF16) {
    visit(FloatLayout<__nv_bfloat16, 1>{});
  } else if (matrix.dtype == DType::kF16) {
    visit(FloatLayout<__half, 2>{});
  } else {
    visit(FloatLayout<float, 3>{});
  }
}

STRAIT_PORTABLE inline int chunk_columns(const WeightView& matrix) {
  return matrix.format == Format::kFloat ? kPanelWidth : Bricks::kColumns;
}

STRAIT_PORTABLE inline int chunks_of(const WeightView& matrix) {
  return matrix.format == Format::kFloat ? ceil_div(matrix.columns, kPanelWidth)
                                         : ceil_div(matrix.columns, Bricks::kColumns);
}

inline int stage_bytes(const WeightView& matrix) {
  int bytes = 0;
  with_layout(matrix, [&](auto layout) { bytes = layout.kStageBytes; });
  return bytes;
}

}  // namespace strait::cuda
