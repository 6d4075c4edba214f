#include "plan/schedule.h"

#include <algorithm>

#include "base/error.h"
#include "plan/buffers.h"
#include "plan/cpu_kernels.h"
#include "plan/cuda_kernels.h"

namespace strait {
namespace {

bool contains(const std::vector<ValueId>& values, ValueId value) {
  return std::ranges::find(values, value) != values.end();
}

bool share_rows(RowSet a, RowSet b) { return a == b || a == RowSet::kAll || b == RowSet::kAll; }

// A launch loads what it does not make itself, and stores what another launch loads.
void find_loads_and_stores(const Plan& plan, std::vector<Launch>& launches) {
  std::vector<std::vector<ValueId>> writes(launches.size());
  std::vector<std::vector<RowSet>> loaded_for(plan.values.size());
  for (size_t i = 0; i < launches.size(); ++i) {
    Launch& launch = launches[i];
    for (const Op& op : launch.ops) {
      const Operands operands = operands_of(op);
      for (const ValueId value : operands.reads) {
        const bool made_here = contains(writes[i], value) && !plan.values[value].persistent();
        if (made_here || contains(launch.loads, value)) continue;
        launch.loads.push_back(value);
        loaded_for[value].push_back(launch.rows);
      }
      writes[i].insert(writes[i].end(), operands.writes.begin(), operands.writes.end());
    }
  }
  for (size_t i = 0; i < launches.size(); ++i) {
    const auto needs_these_rows = [&](RowSet rows) { return share_rows(rows, launches[i].rows); };
    for (const ValueId value : writes[i]) {
      if (plan.values[value].persistent() ||
          std::ranges::any_of(loaded_for[value], needs_these_rows)) {
        launches[i].stores.push_back(value);
      }
    }
  }
}

void number_draft_passes(std::vector<Launch>& launches) {
  int pass = kNoPass;
  for (Launch& launch : launches) {
    if (launch.find<op::SelectDrafting>() != nullptr) pass = 0;
    launch.pass = pass;
    if (const auto* propose = launch.find<op::Propose>()) {
      Launch& before = (&launch)[-1];
      before.for_rare_tokens = contains(before.stores, propose->rare_logits);
      ++pass;
    }
  }
}

int64_t bytes_per(Extent extent, const Plan& plan) {
  int64_t bytes = 0;
  for (const Value& value : plan.values) bytes += value.extent == extent ? value.row_bytes() : 0;
  return bytes;
}

bool is_kept(const Value& value, Keep keep) {
  return (keep == Keep::kEverything && value.role != Role::kScratch) ||
         (keep == Keep::kRoutes && value.role == Role::kIndex);
}

// Fills in the offsets of the values in the arena, and returns the arena's size.
int64_t place_in_arena(const Schedule& schedule, Program& program) {
  const std::vector<Value>& values = schedule.plan.values;
  const auto end = static_cast<int>(program.launches.size());
  std::vector<Lifetime> lifetimes;
  std::vector<int> lifetime_of(values.size(), -1);  // by buffer
  std::vector<ValueId> stored;
  for (int i = 0; i < end; ++i) {
    const Launch& launch = program.launches[i];
    for (const auto* list : {&launch.loads, &launch.stores, &launch.scratch}) {
      for (const ValueId id : *list) {
        const Value& value = values[id];
        if (value.persistent()) continue;
        stored.push_back(id);
        int& index = lifetime_of[value.buffer];
        if (index < 0) {
          index = static_cast<int>(lifetimes.size());
          const int64_t rows = capacity_of(value.extent, schedule.options.limits, program.max_rows);
          lifetimes.push_back(
              {round_up(rows * value.stride * size_of(value.dtype), kBufferAlignment), i, i});
        }
        const int last = is_kept(value, schedule.options.keep) ? end : i;
        lifetimes[index].last = std::max(lifetimes[index].last, last);
      }
    }
  }
  const std::vector<int64_t> offsets = assign_offsets(lifetimes);
  int64_t size = 0;
  for (const ValueId id : stored) {
    const int index = lifetime_of[values[id].buffer];
    program.offsets[id] = offsets[index] + values[id].column * size_of(values[id].dtype);
    size = std::max(size, offsets[index] + lifetimes[index].bytes);
  }
  return size;
}

// Returns where a block of `bytes` starts at the end of one that has `size` so far.
int64_t append(int64_t& size, int64_t bytes) {
  const int64_t offset = size;
  size += round_up(bytes, kBufferAlignment);
  return offset;
}

}  // namespace

const Program& Schedule::program_for(int rows) const {
  for (const Program& program : programs) {
    if (rows <= program.max_rows) return program;
  }
  fail("a step of {} rows passes the limit of {}", rows, options.limits.rows);
}

Schedule make_schedule(Plan plan, const ScheduleOptions& options) {
  if (options.limits.drafts > plan.max_drafts) {
    fail("the plan has room for {} drafts, not {}", plan.max_drafts, options.limits.drafts);
  }
  const bool cpu = options.device == Device::kCpu;
  Schedule schedule{std::move(plan), options};
  schedule.programs = (cpu ? choose_cpu_kernels : choose_cuda_kernels)(schedule.plan, options);

  for (const Weight& weight : schedule.plan.weights) {
    const int64_t bytes = weight.on_host ? 0 : (cpu ? cpu_weight_bytes : cuda_weight_bytes)(weight);
    if (weight.on_host) schedule.memory.mapped += weight.bytes();
    schedule.weight_offsets.push_back(append(schedule.memory.weights, bytes));
  }
  std::vector<int64_t> cache_offsets;
  for (const Value& value : schedule.plan.values) {
    const int64_t bytes = capacity_of(value.extent, options.limits, 0) * value.row_bytes();
    cache_offsets.push_back(value.persistent() ? append(schedule.memory.cache, bytes) : kOnChip);
  }
  for (Program& program : schedule.programs) {
    find_loads_and_stores(schedule.plan, program.launches);
    number_draft_passes(program.launches);
    program.offsets = cache_offsets;
    schedule.memory.arena = std::max(schedule.memory.arena, place_in_arena(schedule, program));
  }
  return schedule;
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
