#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/device/basics.cuh"

namespace strait::cuda {

// Eight numbers as FP8, rounded to nearest and saturated.
STRAIT_DEVICE uint2 to_fp8(const Piece& x) {
  const auto four = [&](int i) {
    return __nv_fp8x4_e4m3(float4{x[i], x[i + 1], x[i + 2], x[i + 3]}).__x;
  };
  return {four(0), four(4)};
}

// The result of a kernel that may be followed by a Quantise: the activation, its FP8 copy, or both.
struct Result {
  Rows<Act> plain;
  Rows<uint8_t> codes;
  Rows<float> scales;

  static Result of(const Call& call, ValueId value) {
    const auto* op = call.launch.find<op::Quantise>();
    if (op == nullptr) return {call.value(value)};
    return {call.value(value), call.value<uint8_t>(op->codes), call.value<float>(op->scales)};
  }

  // If there is an FP8 copy, each half of a warp calls it as one, on one block of columns.
  STRAIT_DEVICE void store(int row, int column, const Piece& unrounded) const {
    const uint4 bits = unrounded.bits();
    if (plain) *reinterpret_cast<uint4*>(plain[row] + column) = bits;
    if (!codes) return;
    const Piece x(bits);
    float top = 0;
#pragma unroll
    for (const float value : x.at) top = max(top, fabsf(value));
    top = __uint_as_float(__reduce_max_sync(0xFFFF << (lane_id() & 16), __float_as_uint(top)));
    const float scale = op::Quantise::scale_for(top);
    const float inverse = __frcp_rn(scale);
    *reinterpret_cast<uint2*>(codes[row] + column) =
        to_fp8(Piece::of([&](int i) { return x[i] * inverse; }));
    if (lane_id() % 16 == 0) scales[row][column / op::Quantise::kBlock] = scale;
  }
};

}  // namespace strait::cuda
