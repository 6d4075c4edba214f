#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/result.h"

namespace strait::cuda {

// Eight numbers as FP8, rounded to nearest and saturated.
STRAIT_DEVICE uint2 to_fp8(const Piece& x) {
  const auto four = [&](int i) {
    return __nv_fp8x4_e4m3(float4{x[i], x[i + 1], x[i + 2], x[i + 3]}).__x;
  };
  return {four(0), four(4)};
}

// `top` is the largest magnitude in the piece's block of columns.
STRAIT_DEVICE void store_codes(const Result& result, int row, int column, uint4 bits, float top) {
  const Piece x(bits);
  const float scale = op::Quantise::scale_for(top);
  // A scale is a normal number, so one step of Newton's method rounds correctly.
  const float guess = __fdividef(1, scale);
  const float inverse = fmaf(guess, fmaf(-scale, guess, 1), guess);
  *reinterpret_cast<uint2*>(result.codes[row] + column) =
      to_fp8(Piece::of([&](int i) { return x[i] * inverse; }));
  if (lane_id() % 16 == 0) result.scales[row][column / op::Quantise::kBlock] = scale;
}

// If there is an FP8 copy, each half of a warp calls it as one, on one block of columns.
STRAIT_DEVICE void store(const Result& result, int row, int column, const Piece& unrounded) {
  const uint4 bits = unrounded.bits();
  if (result.plain) *reinterpret_cast<uint4*>(result.plain[row] + column) = bits;
  if (result.codes) store_codes(result, row, column, bits, largest_of_half_warp(bits));
}

// The same without branches, so that several calls overlap.
STRAIT_DEVICE void store_whole_warp(const Result& result, int row, int column, uint4 bits,
                                    bool writes) {
  const float top = reduce_lanes<16>(largest_of(bits), Max{});
  if (writes && result.plain) *reinterpret_cast<uint4*>(result.plain[row] + column) = bits;
  if (writes && result.codes) store_codes(result, row, column, bits, top);
}

}  // namespace strait::cuda
