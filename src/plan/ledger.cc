#include "plan/ledger.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace strait {
namespace {

std::string_view kind_of(Role role) {
  static constexpr std::array<std::string_view, 7> kKinds = {
      "activation", "narrow", "wide", "index", "scratch", "kv", "state"};
  return kKinds.at(static_cast<size_t>(role));
}

void name_kernel(LedgerEntry& entry, std::string_view kernel) {
  if (entry.kernel.ends_with(kernel)) return;
  if (!entry.kernel.empty()) entry.kernel += '+';
  entry.kernel += kernel;
}

class Bookkeeper {
 public:
  Bookkeeper(const Schedule& schedule, const StepShape& shape)
      : schedule_(schedule),
        plan_(schedule.plan),
        program_(schedule.program_for(shape.rows())),
        step_(shape),
        value_entries_(plan_.values.size(), -1),
        weight_entries_(plan_.weights.size(), -1) {}

  Ledger run() && {
    for (const Launch& launch : program_.launches) {
      ledger_.launches.emplace_back();
      shape_ = shape_for(launch, step_);
      if (runs_in(launch, plan_, step_)) book(launch);
    }
    // What this step leaves alone still takes memory.
    for (WeightId id = 0; id < std::ssize(plan_.weights); ++id) weight_entry(id);
    return std::move(ledger_);
  }

 private:
  void book(const Launch& launch) {
    for (const Op& op : launch.ops) {
      const Operands operands = operands_of(op);
      for (const WeightId weight : operands.weights) book_weight(launch, op, weight);
      for (const ValueId value : operands.writes) name_kernel(value_entry(value), launch.kernel);
      ledger_.launches.back().flops += flops(launch, op);
    }
    for (const ValueId id : launch.loads)
      count(value_entry(id).bytes_read, traffic(launch, id, false));
    for (const ValueId id : launch.stores) {
      count(value_entry(id).bytes_written, traffic(launch, id, true));
    }
    for (const ValueId id : launch.scratch) {
      LedgerEntry& entry = value_entry(id);
      // A workspace's traffic is known only to its kernel.
      const int64_t bytes =
          plan_.values[id].extent == Extent::kOnce ? 0 : traffic(launch, id, false);
      if (entry.kernel.empty()) {
        name_kernel(entry, launch.kernel);
        count(entry.bytes_written, bytes);
      }
      count(entry.bytes_read, bytes);
    }
  }

  void count(int64_t& column, int64_t bytes) {
    column += bytes;
    ledger_.launches.back().bytes += bytes;
  }

  int64_t rows(const Launch& launch, ValueId value) const {
    return rows_of(plan_.values[value].extent, launch.rows, shape_);
  }

  // The tokens up to a row's own, on average.
  int64_t visible(const Launch& launch) const {
    const int64_t each =
        rows_of(Extent::kRows, launch.rows, shape_) / rows_of(Extent::kSlots, launch.rows, shape_);
    return shape_.context + (each + 1) / 2;
  }

  int64_t attended(const Launch& launch, const op::Attend& attend) const {
    if (attend.blocks == kNoValue) return visible(launch);
    return std::min(visible(launch), plan_.values[attend.blocks].width * attend.block +
                                         visible(launch) % attend.block);
  }

  StateTraffic state_traffic_of(const Launch& launch) const {
    if (launch.rows == RowSet::kLong || shape_.short_sequences == 0) return {};
    const double drafts = static_cast<double>(shape_.short_rows - shape_.short_sequences) /
                          static_cast<double>(rows_of(Extent::kSlots, launch.rows, shape_));
    return state_traffic(schedule_.options.device, drafts);
  }

  int64_t traffic(const Launch& launch, ValueId id, bool writing) const {
    const Value& value = plan_.values[id];
    const int64_t tokens = rows_of(Extent::kRows, launch.rows, shape_);
    const int64_t sequences = rows_of(Extent::kSlots, launch.rows, shape_);
    if (const auto* attend = launch.find<op::Attend>();
        attend && attend->blocks != kNoValue && id == attend->cache) {
      return tokens * attended(launch, *attend) * value.row_bytes() / kPageTokens;
    }
    if (const auto* ngrams = launch.find<op::EmbedNgrams>(); ngrams && id == ngrams->history) {
      return tokens * (writing ? 1 : ngrams->hash.order()) * size_of(value.dtype);
    }
    if (value.reason == WideReason::kIndexerScores) {
      return tokens * (visible(launch) / launch.find<op::SelectBlocks>()->block) *
             size_of(value.dtype);
    }
    if (value.extent == Extent::kPages) {
      return (tokens + (writing ? 0 : sequences * shape_.context)) * value.row_bytes() /
             kPageTokens;
    }
    const auto of_ring = [&](int ring) {
      const int64_t kept = sequences * (ring - kMaxShortRows);
      return (writing ? std::min(tokens, kept) : kept) * value.row_bytes() / ring;
    };
    if (const auto* conv = launch.find<op::Convolve>(); conv && id == conv->history) {
      return of_ring(conv->ring);
    }
    if (const auto* pool = launch.find<op::PoolKeys>(); pool && id == pool->history) {
      return of_ring(pool->ring);
    }
    if (const auto* delta = launch.find<op::DeltaRule>()) {
      const StateTraffic each = state_traffic_of(launch);
      const auto share = [&](double part) {
        return std::llround(static_cast<double>(sequences * value.row_bytes()) * part);
      };
      if (id == delta->state && writing) return share(each.writes);
      if (id == delta->pending_keys || id == delta->pending_deltas || id == delta->pending_decays)
        return share((writing ? each.rows_kept : each.rows_replayed) / kPendingRows);
    }
    if (const auto* propose = launch.find<op::Propose>();
        propose && id == propose->rare_logits && !shape_.drafts_rare_tokens) {
      return 0;
    }
    if (const auto* select = launch.find<op::SelectOutputs>(); select && id == select->x) {
      return shape_.outputs * value.row_bytes();
    }
    return rows(launch, id) * value.row_bytes();
  }

  void book_weight(const Launch& launch, const Op& op, WeightId id) {
    const Weight& weight = plan_.weights[id];
    int64_t bytes = weight.bytes();
    if (const auto* embed = std::get_if<op::Embed>(&op)) {
      bytes = rows(launch, embed->out) * weight.row_bytes();
    } else if (const auto* next = std::get_if<op::EmbedNext>(&op)) {
      bytes = rows(launch, next->out) * weight.row_bytes();
    } else if (const auto* ngrams = std::get_if<op::EmbedNgrams>(&op)) {
      bytes = rows(launch, ngrams->out) * ngrams->hash.heads() * weight.row_bytes();
    } else if (const ValueId experts = experts_of(op); experts != kNoValue) {
      const auto chosen = static_cast<int>(plan_.values[experts].width);
      bytes = std::llround(evenly_routed_experts(weight.groups, chosen, rows(launch, experts))) *
              (bytes / weight.groups);
    }
    LedgerEntry& entry = weight_entry(id);
    name_kernel(entry, launch.kernel);
    count(entry.bytes_read, bytes);
  }

  static ValueId experts_of(const Op& op) {
    if (const auto* up = std::get_if<op::ExpertsUp>(&op)) return up->experts;
    if (const auto* down = std::get_if<op::ExpertsDown>(&op)) return down->experts;
    if (const auto* gather = std::get_if<op::Gather>(&op)) return gather->experts;
    return kNoValue;
  }

  int64_t flops(const Launch& launch, const Op& op) const {
    if (std::holds_alternative<op::Gather>(op)) return 0;
    if (const auto* project = std::get_if<op::Project>(&op)) {
      int64_t outputs = 0;
      for (const ValueId out : project->outs) outputs += plan_.values[out].width;
      return 2 * rows(launch, project->x) * plan_.values[project->x].width * outputs;
    }
    if (const ValueId experts = experts_of(op); experts != kNoValue) {
      const Weight& matrix = plan_.weights[operands_of(op).weights.front()];
      return 2 * rows(launch, experts) * plan_.values[experts].width * matrix.rows * matrix.columns;
    }
    if (const auto* attend = std::get_if<op::Attend>(&op)) {
      return 4 * rows(launch, attend->q) * attended(launch, *attend) *
             plan_.values[attend->q].width;
    }
    if (const auto* select = std::get_if<op::SelectBlocks>(&op)) {
      return 2 * rows(launch, select->q) * (visible(launch) / select->block) *
             plan_.values[select->q].width;
    }
    if (const auto* delta = std::get_if<op::DeltaRule>(&op)) {
      return 6 * rows(launch, delta->qkv) * plan_.values[delta->state].width;
    }
    return 0;
  }

  LedgerEntry& value_entry(ValueId id) {
    if (value_entries_[id] < 0) {
      const Value& value = plan_.values[id];
      const int64_t capacity =
          capacity_of(value.extent, schedule_.options.limits, program_.max_rows);
      const int64_t used =
          value.persistent() ? capacity : rows_of(value.extent, RowSet::kAll, shape_);
      value_entries_[id] = static_cast<int>(ledger_.entries.size());
      ledger_.entries.push_back(
          {.name = value.name,
           .kind = kind_of(value.role),
           .dtype = value.dtype,
           .shape = {used, value.width},
           .bytes_allocated = program_.offsets[id] == kOnChip ? 0 : capacity * value.row_bytes(),
           .reason = value.reason});
    }
    return ledger_.entries[value_entries_[id]];
  }

  LedgerEntry& weight_entry(WeightId id) {
    if (weight_entries_[id] < 0) {
      const Weight& weight = plan_.weights[id];
      const std::vector<int64_t>& offsets = schedule_.weight_offsets;
      const int64_t end = id + 1 < std::ssize(offsets) ? offsets[id + 1] : schedule_.memory.weights;
      LedgerEntry entry{.name = weight.name,
                        .kind = weight.on_host ? "mapped" : "weight",
                        .dtype = weight.dtype,
                        .format = weight.format,
                        .shape = {weight.groups, weight.rows, weight.columns},
                        .bytes_allocated = end - offsets[id]};
      while (entry.shape.size() > 1 && entry.shape.front() == 1) {
        entry.shape.erase(entry.shape.begin());
      }
      if (!weight.quantised() && weight.dtype == DType::kF32) {
        entry.reason =
            weight.computed.empty() ? WideReason::kStored : WideReason::kRotaryFrequencies;
      }
      weight_entries_[id] = static_cast<int>(ledger_.entries.size());
      ledger_.entries.push_back(std::move(entry));
    }
    return ledger_.entries[weight_entries_[id]];
  }

  const Schedule& schedule_;
  const Plan& plan_;
  const Program& program_;
  StepShape step_;
  StepShape shape_;  // of the launch at hand
  std::vector<int> value_entries_;
  std::vector<int> weight_entries_;
  Ledger ledger_;
};

}  // namespace

Ledger make_ledger(const Schedule& schedule, const StepShape& shape) {
  return Bookkeeper(schedule, shape).run();
}

// Drafts are always left pending. A GPU leaves all rows so until they no longer fit.
StateTraffic state_traffic(Device device, double drafts) {
  if (device != Device::kCuda) return {1, drafts, drafts};
  const auto with_rows = [](double rows) -> StateTraffic {
    const double steps = std::max(std::floor((kPendingRows + 1) / rows), 1.0);
    return {1 / steps, rows - 1 / steps, (steps + 1) * rows / 2 - 1};
  };
  // A mean between two counts stands for some sequences with each.
  const double whole = std::floor(drafts);
  const StateTraffic fewer = with_rows(whole + 1);
  const StateTraffic more = with_rows(whole + 2);
  const auto mean = [&](double StateTraffic::* part) {
    return std::lerp(fewer.*part, more.*part, drafts - whole);
  };
  return {mean(&StateTraffic::writes), mean(&StateTraffic::rows_kept),
          mean(&StateTraffic::rows_replayed)};
}

double evenly_routed_experts(int experts, int chosen, int64_t rows) {
  return experts * (1 - std::pow(1 - static_cast<double>(chosen) / experts, rows));
}

}  // namespace strait
