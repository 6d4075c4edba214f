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

  // What a stream gets of the update.
  STRAIT_DEVICE float share_for(Act gate) const {
    return 2 * sigmoid(__fdividef(static_cast<float>(gate), streams));
  }

  STRAIT_DEVICE uint4 apply(uint4 stream_bits, const Piece& update, int row, int stream) const {
    if (!gates) return update.bits();
    const float weight = share_for(gates[row][stream]);
    const Piece x(stream_bits);
    return Piece::of([&](int i) { return x[i] + weight * update[i]; }).bits();
  }
};

}  // namespace strait::cuda
