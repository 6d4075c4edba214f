#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/dtype.h"

namespace strait {

// An index into Plan::values.
using ValueId = int32_t;
inline constexpr ValueId kNoValue = -1;

enum class Role : uint8_t {
  kActivation,  // passes between ops, in the model dtype
  kNarrow,      // a quantised copy of an activation, for a matrix product
  kWide,        // passes between ops, in f32 for a stated reason
  kIndex,       // integers: token ids, expert ids, the step's description
  kScratch,     // private to one launch
  kKvCache,     // outlives the step, in pages
  kState,       // outlives the step, in slots
};

// What a value has one row for. A split is one short row's share of its context.
enum class Extent : uint8_t { kRows, kOutputs, kSplits, kPages, kSlots, kOnce };

// The only grounds on which a value of a bf16 model may be f32.
enum class WideReason : uint8_t {
  kNone,
  kRecurrentState,
  kDecayGates,
  kRouterWeights,
  kIndexerScores,
  kLogits,
  kSplitSums,
  kThreadTile,
  kRotaryFrequencies,
  kStored,
  kQuantisationScales,
};
std::string_view explain(WideReason reason);

// A row-major table of `width` elements a row.
struct Value {
  std::string name;
  DType dtype = DType::kBF16;
  Role role = Role::kActivation;
  Extent extent = Extent::kRows;
  int64_t width = 0;
  WideReason reason = WideReason::kNone;

  // The results of a merged projection lie side by side in the buffer of the first. Every other
  // value is its own buffer, with no gap between rows.
  ValueId buffer = kNoValue;
  int64_t column = 0;
  int64_t stride = 0;

  bool persistent() const { return role == Role::kKvCache || role == Role::kState; }
  int64_t row_bytes() const { return width * size_of(dtype); }
};

}  // namespace strait
