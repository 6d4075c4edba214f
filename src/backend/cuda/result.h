#pragma once

#include "backend/cuda/call.h"

namespace strait::cuda {

// The result of a kernel that may be followed by a Quantise: the activation, its FP8 copy, or both.
struct Result {
  Rows<Act> plain;
  Rows<uint8_t> codes;
  Rows<float> scales;

  // A launch that only quantises has no `value`.
  static Result of(const Call& call, ValueId value) {
    const auto* op = call.launch.find<op::Quantise>();
    if (op == nullptr || (value != kNoValue && value != op->x)) return {call.value(value)};
    return {call.value(value), call.value<uint8_t>(op->codes), call.value<float>(op->scales)};
  }
};

}  // namespace strait::cuda
