#pragma once

#include "backend/cuda/device/basics.cuh"

namespace strait::cuda {

// The operands of an op::Inject, beside the streams.
struct Injection {
  Rows<Act> gates;  // absent where the streams start
  int streams;

  static Injection of(const Call& call, const op::Inject& op) {
    const auto& values = call.schedule.plan.values;
    return {call.value(op.gates), static_cast<int>(values[op.out].width / values[op.update].width)};
  }

  STRAIT_DEVICE uint4 apply(uint4 stream_bits, const Piece& update, int row, int stream) const {
    if (!gates) return update.bits();
    const float weight = 2 * sigmoid(static_cast<float>(gates[row][stream]) / streams);
    const Piece x(stream_bits);
    return Piece::of([&](int i) { return x[i] + weight * update[i]; }).bits();
  }
};

// The same norm for one stream's part of the weight.
STRAIT_DEVICE NormView of_stream(NormView norm, int first_column) {
  norm.weight.data += first_column * size_of(norm.weight.dtype);
  return norm;
}

}  // namespace strait::cuda
