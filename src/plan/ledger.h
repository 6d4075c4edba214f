#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "plan/schedule.h"

namespace strait {

// One value or weight of a step. Bytes count each element once for each launch that needs it.
struct LedgerEntry {
  std::string name;
  std::string_view kind;  // activation, narrow, wide, index, scratch, kv, state or weight
  DType dtype = DType::kBF16;
  Format format = Format::kFloat;  // of a weight; any other replaces the dtype
  std::vector<int64_t> shape;
  int64_t bytes_written = 0;
  int64_t bytes_read = 0;
  int64_t bytes_allocated = 0;  // values in the arena share theirs by lifetime
  std::string kernel;  // that writes it, or reads it if it is a weight; several are joined by '+'
  WideReason reason = WideReason::kNone;
};

struct LaunchCost {
  int64_t bytes = 0;
  int64_t flops = 0;  // of matrix products
};

struct Ledger {
  std::vector<LedgerEntry> entries;  // in the order of first use
  std::vector<LaunchCost> launches;  // as in the step's program
};

// Reads the ledger off the program that a step of this shape runs. Experts count as evenly routed.
Ledger make_ledger(const Schedule& schedule, const StepShape& shape);

// What a step does with a short sequence's GDN state besides reading it, on average over the steps.
struct StateTraffic {
  double writes = 1;
  double rows_kept = 0;  // pending
  double rows_replayed = 0;
};

// For sequences with a mean of so many drafts a step.
StateTraffic state_traffic(Device device, double drafts);

// How many of `experts` a step touches on average if each row picks `chosen` of them at random.
double evenly_routed_experts(int experts, int chosen, int64_t rows);

}  // namespace strait
