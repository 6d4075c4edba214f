#include <algorithm>

#include "base/error.h"
#include "plan/buffers.h"
#include "plan/cpu_kernels.h"
#include "plan/cuda_kernels.h"
#include "plan/schedule.h"

namespace strait {
namespace {

bool contains(const std::vector<ValueId>& values, ValueId value) {
  return std::ranges::find(values, value) != values.end();
}

bool share_rows(RowSet a, RowSet b) { return a == b || a == RowSet::kAll || b == RowSet::kAll; }

// A launch loads what it does not make itself, or relays, and stores what any launch loads.
void find_loads_and_stores(const Plan& plan, std::vector<Launch>& launches) {
  std::vector<std::vector<ValueId>> writes(launches.size());
  std::vector<std::vector<RowSet>> loaded_for(plan.values.size());
  for (size_t i = 0; i < launches.size(); ++i) {
    Launch& launch = launches[i];
    for (const Op& op : launch.ops) {
      const Operands operands = operands_of(op);
      for (const ValueId value : operands.reads) {
        const bool made_here = contains(writes[i], value) && !plan.values[value].persistent() &&
                               !contains(launch.relayed, value);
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

Schedule make_schedule(Plan plan, const ScheduleOptions& options) {
  if (options.limits.drafts > plan.max_drafts) {
    fail("the plan is for {} drafts, not {}", plan.max_drafts, options.limits.drafts);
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

}  // namespace strait
