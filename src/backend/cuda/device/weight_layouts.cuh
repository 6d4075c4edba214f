#pragma once

#include "backend/cuda/device/brick_layout.cuh"
#include "backend/cuda/device/float_layout.cuh"
#include "backend/cuda/device/fp8_layout.cuh"

// How a warp brings a chunk of a tile, 16 weight rows by kColumns, through shared memory to the
// tensor cores. Every matrix kernel is a template over these layouts, which offer:
//   Source    a lane's share of the copying, which moves along a tile's chunks;
//   dot()     adds its product with up to eight rows to two sets of sums, changing no weight;
//   decode()  gives 64 of its columns as bf16, for products with many rows.
namespace strait::cuda {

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

inline constexpr int kFirstBrickFormat = 3;
inline constexpr int kFormatCount = kFormats.size();

#pragma nv_exec_check_disable
template <class Visit>
STRAIT_PORTABLE __forceinline__ void with_layout(const WeightView& matrix, Visit visit) {
  static_assert(is_fp8(Format{1}) && is_fp8(Format{2}) && !is_fp8(Format{kFirstBrickFormat}));
  if (static_cast<int>(matrix.format) >= kFirstBrickFormat) {
    with_bricks<kFirstBrickFormat, kFormatCount>(static_cast<int>(matrix.format), visit);
  } else if (matrix.format != Format::kFloat) {
    visit(Fp8Layout{});
  } else if (matrix.dtype == DType::kBF16) {
    visit(FloatLayout<__nv_bfloat16, 1>{});
  } else if (matrix.dtype == DType::kF16) {
    visit(FloatLayout<__half, 2>{});
  } else {
    visit(FloatLayout<float, 3>{});
  }
}

#pragma nv_exec_check_disable
template <class Layout, class Visit>
STRAIT_PORTABLE __forceinline__ void visit_streamed(Layout layout, int, Visit& visit) {
  visit(layout);
}

// Bricks that have the most work for their bytes go two at a time, to halve the turns of the loop.
#pragma nv_exec_check_disable
template <Format kFormat, class Visit>
STRAIT_PORTABLE __forceinline__ void visit_streamed(BrickLayout<kFormat> single, int columns,
                                                    Visit& visit) {
  using Share = BrickShare<kFormat>;
  if constexpr (Share::kBits >= 4 && Share::kCodes != Codes::kIq4) {
    visit(single);
  } else if constexpr (Share::kSharesBlocks) {
    visit(BrickLayout<kFormat, 2>{});
  } else {
    columns % (2 * Bricks::kColumns) == 0 ? visit(BrickLayout<kFormat, 2>{}) : visit(single);
  }
}

// As with_layout(), for a WeightStream.
#pragma nv_exec_check_disable
template <class Visit>
STRAIT_PORTABLE __forceinline__ void with_streamed_layout(const WeightView& matrix, Visit visit) {
  with_layout(matrix, [&](auto layout) { visit_streamed(layout, matrix.columns, visit); });
}

struct ChunkShape {
  int bytes;
  int count;  // of a tile

  int tile_bytes() const { return bytes * count; }
};

template <class Layout>
ChunkShape chunks_of(const WeightView& matrix, Layout) {
  return {Layout::kStageBytes, ceil_div(matrix.columns, Layout::kColumns)};
}

inline ChunkShape streamed_chunks_of(const WeightView& matrix) {
  ChunkShape shape{};
  with_streamed_layout(matrix, [&](auto layout) { shape = chunks_of(matrix, layout); });
  return shape;
}

}  // namespace strait::cuda
