#pragma once

#include "backend/cuda/device/basics.cuh"

namespace strait::cuda {

// An op::Rotate on one head that a warp holds, a piece in each lane.
struct Rotation {
  NormView norm;
  WeightView frequencies;
  float magnitude;
  int size;

  // Room in shared memory.
  using Turns = float2[kCudaMaxHeadSize / 2];
  using Head = float[kCudaMaxHeadSize];

  static Rotation of(const Call& call, const op::Rotate& op) {
    return {call.norm(op.norm), call.weight(op.frequencies), op.magnitude, op.head_size};
  }

  STRAIT_DEVICE int pairs() const { return frequencies.columns; }

  STRAIT_DEVICE float2 turn(int position, int pair) const {
    float2 turn;
    sincosf(static_cast<float>(position) * element(frequencies, pair), &turn.y, &turn.x);
    return {turn.x * magnitude, turn.y * magnitude};
  }

  // The lane's piece of the norm's weight.
  STRAIT_DEVICE Piece weight() const {
    const int first = lane_id() * kPiece;
    return norm.weight.data != nullptr && first < size ? piece_of(norm.weight, first) : Piece{};
  }

  // Lanes past the head's end pass zeros.
  STRAIT_DEVICE Piece apply(Piece x, const Piece& weight, const Turns& turns, Head& whole) const {
    if (norm.weight.data != nullptr) {
      x = normalised(x, inverse_rms(norm, reduce_lanes(x.sum_of_squares(), Sum{}), size), norm,
                     weight);
    }
    const int first = lane_id() * kPiece;
    const bool turning = first < 2 * pairs();
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (turning) whole[first + i] = x[i];
    }
    __syncwarp();
    if (!turning) return x;
    return Piece::of([&](int i) {
      const int j = first + i;
      const int back = j - pairs();
      if (back < 0) return x[i] * turns[j].x - whole[j + pairs()] * turns[j].y;
      return back < pairs() ? x[i] * turns[back].x + whole[back] * turns[back].y : x[i];
    });
  }
};

}  // namespace strait::cuda
