#include "plan/schedule.h"

#include <algorithm>

#include "base/error.h"

namespace strait {
namespace {

int64_t bytes_per(Extent extent, const Plan& plan) {
  int64_t bytes = 0;
  for (const Value& value : plan.values) bytes += value.extent == extent ? value.row_bytes() : 0;
  return bytes;
}

}  // namespace

const Program& Schedule::program_for(int rows) const {
  for (const Program& program : programs) {
    if (rows <= program.max_rows) return program;
  }
  fail("a step of {} rows passes the limit of {}", rows, options.limits.rows);
}

int64_t page_bytes(const Plan& plan) { return bytes_per(Extent::kPages, plan); }
int64_t slot_bytes(const Plan& plan) { return bytes_per(Extent::kSlots, plan); }

std::vector<CacheRegion> cache_regions(const Schedule& schedule, Extent extent) {
  std::vector<CacheRegion> regions;
  for (size_t id = 0; id < schedule.plan.values.size(); ++id) {
    const Value& value = schedule.plan.values[id];
    if (value.extent == extent) {
      regions.push_back({schedule.programs.front().offsets[id], value.row_bytes()});
    }
  }
  return regions;
}

int64_t capacity_of(Extent extent, const Limits& limits, int max_rows) {
  switch (extent) {
    case Extent::kRows:
      return max_rows;
    case Extent::kOutputs:
      return std::min(max_rows, limits.outputs);
    case Extent::kSplits:
      return kSplitRowsOfAStep;
    case Extent::kPages:
      return limits.pages;
    case Extent::kSlots:
      return limits.slots;
    case Extent::kOnce:
      break;
  }
  return 1;
}

int64_t rows_of(Extent extent, RowSet rows, const StepShape& shape) {
  const auto pick = [rows](int64_t of_short, int64_t of_long) {
    return (rows == RowSet::kLong ? 0 : of_short) + (rows == RowSet::kShort ? 0 : of_long);
  };
  const int64_t sequences = pick(shape.short_sequences, shape.long_sequences);
  const int64_t tokens = pick(shape.short_rows, shape.long_rows);
  switch (extent) {
    case Extent::kRows:
      return tokens;
    case Extent::kOutputs:
      return shape.outputs;
    case Extent::kSplits: {
      // An estimate, for two key heads. Only the device knows how it cuts.
      const int64_t splits =
          std::min<int64_t>(kSplitRowsOfAStep / 16 / std::max({sequences, tokens / 16, int64_t{1}}),
                            shape.context / kPageTokens + 1);
      return splits > 1 ? tokens * splits : 0;
    }
    case Extent::kPages:
      return ceil_div<int64_t>(sequences * shape.context + tokens, kPageTokens);
    case Extent::kSlots:
      return sequences;
    case Extent::kOnce:
      break;
  }
  return 1;
}

bool runs_in(const Launch& launch, const Plan& plan, const StepShape& shape) {
  if (!is_asked_for(launch, shape)) return false;
  const std::vector<ValueId> writes = operands_of(launch.ops.back()).writes;
  const bool on_outputs = plan.values[writes.front()].extent == Extent::kOutputs;
  return rows_of(on_outputs ? Extent::kOutputs : Extent::kRows, launch.rows,
                 shape_for(launch, shape)) > 0;
}

}  // namespace strait
