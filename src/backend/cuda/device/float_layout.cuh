#pragma once

#include "backend/cuda/device/row_major.cuh"
#include "backend/cuda/device/staged_rows.cuh"

namespace strait::cuda {

// Row-major floats. F16 and F32 reach the tensor cores as sums of bf16 planes, which is exact.
template <class T, int kPlaneCount>
struct FloatLayout {
  using Panel = RowMajor<std::is_same_v<T, float> ? 2 : 1>;
  using Source = Panel::Source;
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kColumns = kPanelWidth;
  static_assert(kColumns == kCudaFloatColumns);
  static constexpr bool kHasLoneRow = false;
  static constexpr bool kTakesHalves = false;
  static constexpr int kStageBytes = Panel::kBytes;

  STRAIT_DEVICE static void dot(const std::byte* stage, StagedRows x, float (&sums)[2][4]) {
    Strip planes[kPlanes];
    decode(stage, 0, planes);
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
      for (const Strip& plane : planes) x.multiply(sums[step % 2], plane.at[step], step);
    }
  }

  STRAIT_DEVICE static void dot_at(Shared lane_address, const std::byte* /*scales*/, StagedRows x,
                                   float (&sums)[2][4]) {
    static_assert(kPlanes == 1);
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      x.multiply(sums[step % 2], Panel::load_step(lane_address, step), step);
  }

  STRAIT_DEVICE static void decode(const std::byte* stage, int /*strip*/,
                                   Strip (&planes)[kPlanes]) {
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      if constexpr (kPlanes == 1) {
        planes[0].at[step] = Panel::load_step(Panel::lane_address(shared_address(stage)), step);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int byte = (16 * step + i / 2 * 8 + 2 * quad_lane()) * sizeof(T);
          const T* pair = Panel::template at<T>(stage, quad() + i % 2 * 8, byte);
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
};

}  // namespace strait::cuda
