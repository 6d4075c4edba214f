#pragma once

#include "backend/cuda/device/row_major.cuh"

namespace strait::cuda {

// Row-major floats. F16 and F32 reach the tensor cores as sums of bf16 planes, which is exact.
template <class T, int kPlaneCount>
struct FloatLayout {
  using Panel = RowMajor<std::is_same_v<T, float> ? 2 : 1>;
  using Source = Panel::Source;
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kColumns = kPanelWidth;
  static_assert(kColumns == kCudaFloatColumns);
  static constexpr int kStageBytes = Panel::kBytes;

  STRAIT_DEVICE static void decode(const std::byte* stage, int /*strip*/,
                                   Strip (&planes)[kPlanes]) {
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      Fragment parts[kPlanes];
      if constexpr (kPlanes == 1) {
        parts[0] = Panel::load_step(Panel::lane_address(shared_address(stage)), step);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int byte = (16 * step + i / 2 * 8 + 2 * quad_lane()) * sizeof(T);
          const T* pair = Panel::template at<T>(stage, quad() + i % 2 * 8, byte);
          split(pair[0], pair[1], parts, i);
        }
      }
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) planes[plane].at[step] = parts[plane];
    }
  }
};

}  // namespace strait::cuda
