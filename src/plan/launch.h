#pragma once

#include <string_view>
#include <vector>

#include "plan/ops.h"

namespace strait {

// The sequences that a launch works on. It is skipped in a step that has none of them.
enum class RowSet : uint8_t { kAll, kShort, kLong };

inline constexpr int kNoPass = -1;

// One kernel, with the consecutive ops that it stands for.
struct Launch {
  std::string_view kernel;
  std::vector<Op> ops;
  RowSet rows = RowSet::kAll;
  std::vector<ValueId> scratch;
  std::vector<ValueId> relayed;  // what some of its blocks make and others read, through memory

  // Set when the schedule is made: the values that the kernel takes from memory and leaves there.
  // Whatever else its ops write stays on the chip.
  std::vector<ValueId> loads;
  std::vector<ValueId> stores;
  int pass = kNoPass;            // the draft pass that it belongs to, which is also set then
  bool for_rare_tokens = false;  // it runs only in a step that drafts them

  // The first op of this type after skipping `skip` of them, or null.
  template <class T>
  const T* find(int skip = 0) const {
    for (const Op& op : ops) {
      if (const T* match = std::get_if<T>(&op); match && skip-- == 0) return match;
    }
    return nullptr;
  }
};

}  // namespace strait
