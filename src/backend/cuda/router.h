#pragma once

#include "backend/cuda/call.h"

namespace strait::cuda {

// The values of an op::Route.
struct Router {
  Rows<Act> logits;
  Rows<int32_t> experts;
  Rows<float> weights;
  bool renormalise;

  static Router of(const Call& call, const op::Route& op) {
    return {call.value(op.logits), call.value<int32_t>(op.experts), call.value<float>(op.weights),
            op.renormalise};
  }
};

}  // namespace strait::cuda
