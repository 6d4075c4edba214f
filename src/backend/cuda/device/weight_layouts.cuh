#pragma once

#include "backend/cuda/device/brick_layout.cuh"
#include "backend/cuda/device/float_layout.cuh"
#include "backend/cuda/device/fp8_layout.cuh"

// How a warp brings a chunk of a tile, 16 weight rows by kColumns, through shared memory to the
// tensor cores, in a product with many rows. The layouts offer:
//   Source    a lane's share of the copying, which moves along a tile's chunks;
//   decode()  gives 64 of its columns as bf16.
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
STRAIT_PORTABLE __forceinline__ void with_bricks(const WeightView& matrix, Visit visit) {
  with_bricks<kFirstBrickFormat, kFormatCount>(static_cast<int>(matrix.format), visit);
}

#pragma nv_exec_check_disable
template <bool kMayBeBricks = true, class Visit>
STRAIT_PORTABLE __forceinline__ void with_layout(const WeightView& matrix, Visit visit) {
  static_assert(is_fp8(Format{1}) && is_fp8(Format{2}) && !is_fp8(Format{kFirstBrickFormat}));
  if constexpr (kMayBeBricks) {
    if (static_cast<int>(matrix.format) >= kFirstBrickFormat) return with_bricks(matrix, visit);
  }
  if (matrix.format != Format::kFloat) {
    visit(Fp8Layout{});
  } else if (matrix.dtype == DType::kBF16) {
    visit(FloatLayout<__nv_bfloat16, 1>{});
  } else if (matrix.dtype == DType::kF16) {
    visit(FloatLayout<__half, 2>{});
  } else {
    visit(FloatLayout<float, 3>{});
  }
}

}  // namespace strait::cuda
