#pragma once

#include "backend/cuda/device/basics.cuh"

namespace strait::cuda {

// A page is [key or value][head][token][element].
struct KvPages {
  Rows<std::byte> pages;
  int heads;
  int head_size;
  bool fp8;
  op::KvScales scales;

  static KvPages of(const Call& call, ValueId cache, int heads, int head_size,
                    op::KvScales scales) {
    const bool fp8 = call.schedule.plan.values[cache].dtype == DType::kFP8;
    return {call.bytes(cache), heads, head_size, fp8, fp8 ? scales : op::KvScales{}};
  }

  // So many pages, with a row for each key and each value.
  WeightView as_matrix(int count) const {
    return {.data = pages.data,
            .padded_rows = count * 2 * heads * kPageTokens,
            .row_bytes = token_bytes()};
  }

  STRAIT_PORTABLE int token_bytes() const {
    return fp8 ? head_size : head_size * static_cast<int>(sizeof(Act));
  }
  STRAIT_DEVICE std::byte* keys(int page, int head) const {
    return pages[page] + head * kPageTokens * token_bytes();
  }
  STRAIT_DEVICE std::byte* values(int page, int head) const { return keys(page, heads + head); }
};

}  // namespace strait::cuda
