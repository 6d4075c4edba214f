#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backend/reference/table.h"
#include "base/dtype.h"

namespace strait {

// The relative L2 error that a row may have, where `dtype` is the narrowest that the kernel rounds
// to. `narrow_operands` is for kernels that may also round what they feed to matrix units.
constexpr double tolerance(DType dtype, bool narrow_operands) {
  // Ids are exact.
  if (dtype == DType::kI32) return 0;
  // Sums in another order, and fast exponentials: 512 units in the last place.
  if (dtype == DType::kF32) return 0x1p-14;
  // Half a unit in the last place: only a few codes land on the other side of a rounding.
  if (dtype == DType::kFP8) return 0x1p-4;
  // Two roundings of nearly the same number differ by at most one unit in the last place. Rounded
  // operands, of which the GDN's state keeps a trace, add about as much again.
  return narrow_operands ? 0x1p-6 : 0x1p-7;
}

// A wide row could hide one wild element, so none may be off by more than this many tolerances of
// its own size or, if that is larger, of the row's root mean square.
inline constexpr double kElementTolerances = 16;

struct Comparison {
  const reference::Table& got;
  const reference::Table& want;
  std::vector<int64_t> rows;  // the ones to compare
  double tolerance;

  // Errors are relative to a root mean square of at least this.
  double least_scale;
  std::function<std::string(int64_t)> name_row;
};

// One line with all that helps to find the fault, or nothing if the rows agree.
std::optional<std::string> describe_mismatch(const Comparison& comparison);

}  // namespace strait
