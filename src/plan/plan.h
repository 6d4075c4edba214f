#pragma once

#include <vector>

#include "plan/ops.h"

namespace strait {

// A model's step as a flat list of ops, for no particular device or batch.
struct Plan {
  DType dtype = DType::kBF16;
  int vocabulary = 0;
  int max_drafts = 0;          // of a sequence in a step
  int draft_passes = 0;        // that are recorded; a step runs the first few
  op::RareTokens rare_tokens;  // of those passes
  std::vector<Value> values;
  std::vector<Weight> weights;
  std::vector<Op> ops;

  // Appends a value that is its own buffer.
  ValueId add(Value value) {
    value.buffer = static_cast<ValueId>(values.size());
    value.stride = value.width;
    values.push_back(std::move(value));
    return values.back().buffer;
  }
};

}  // namespace strait
