#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "backend/backend.h"
#include "base/error.h"
#include "base/format_bytes.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/report.h"
#include "model/model.h"
#include "plan/ledger.h"

namespace strait {
namespace {

struct Inspection {
  Schedule schedule;
  std::optional<int64_t> budget;  // unknown for a device that is not here
  std::string shortage;           // why the model does not fit, if so
  StepShape shape;
  Ledger ledger;
};

StepShape requested_shape(const InspectArguments& arguments) {
  const int tokens = arguments.tokens.value_or(arguments.decode_rows > 0 ? 0 : 1);
  StepShape shape{.short_sequences = arguments.decode_rows,
                  .short_rows = arguments.decode_rows,
                  .context = arguments.context};
  if (tokens > kMaxShortRows) {
    shape.long_sequences = 1;
    shape.long_rows = tokens;
  } else if (tokens > 0) {
    shape.short_sequences += 1;
    shape.short_rows += tokens;
  }
  shape.outputs = shape.sequences();
  if (shape.rows() == 0) fail("the step has no rows; raise --tokens or --decode-rows");
  return shape;
}

// Makes a round of the step: each sequence that decodes checks drafts, and proposes the next ones.
void add_drafts(StepShape& shape, int drafts, const Plan& plan) {
  if (drafts == 0) return;
  if (plan.max_drafts == 0) fail("--drafts needs speculation; leave out --no-speculative");
  if (drafts > plan.max_drafts)
    fail("--drafts takes up to {} here; lower it, or raise num_speculative_tokens",
         plan.max_drafts);
  if (shape.short_rows != shape.short_sequences) {
    fail("--drafts takes no --tokens from 2 to {}; leave out one of them", kMaxShortRows);
  }
  shape.short_rows += drafts * shape.short_sequences;
  shape.outputs += drafts * shape.short_sequences;
  shape.drafting = shape.short_sequences;
  shape.draft_passes = std::min(drafts, plan.draft_passes);
}

std::optional<int64_t> memory_budget(const InspectArguments& arguments, Device device) {
  if (const std::optional<double> gib = arguments.memory_gib) {
    if (!(*gib > 0 && *gib <= 1e6)) fail("--memory {} is out of range; give a number of GiB", *gib);
    return usable_bytes(device, static_cast<int64_t>(*gib * (1 << 30)), arguments.engine);
  }
  const std::optional<DeviceInfo> info = probe_device(device);
  if (!info) return std::nullopt;
  return usable_bytes(device, info->free_bytes, arguments.engine);
}

std::string_view format_name(const LedgerEntry& entry) {
  return entry.format == Format::kFloat ? name_of(entry.dtype) : name_of(entry.format);
}

Inspection inspect(const ModelFiles& files, InspectArguments& arguments) {
  Inspection found{.shape = requested_shape(arguments)};
  EngineOptions& options = arguments.engine;
  options.max_num_seqs = std::max(options.max_num_seqs, found.shape.sequences());
  const Device device = choose_device(options);
  const Plan plan = record_plan(files.config, files.tensors.get(), options);
  add_drafts(found.shape, arguments.drafts, plan);
  const std::optional<DeviceInfo> info = probe_device(device);
  const bool hopper = !info || info->hopper;
  const auto fit = [&](int64_t budget) {
    Schedule schedule = fit_schedule(plan, files.config.context, device, options, budget, hopper);
    if (schedule.options.limits.rows >= found.shape.rows()) return schedule;
    EngineOptions wider = options;
    wider.max_num_batched_tokens = found.shape.rows();
    return fit_schedule(plan, files.config.context, device, wider, budget, hopper);
  };

  found.schedule = fit(INT64_MAX);
  const int context = found.schedule.options.limits.context;
  const int length = arguments.context + std::max(arguments.tokens.value_or(1), 1);
  if (length > context) {
    fail("a sequence of {} tokens is longer than the context of {}; lower --tokens or --context",
         length, context);
  }
  found.budget = memory_budget(arguments, device);
  if (found.budget && *found.budget < found.schedule.memory.total()) {
    try {
      found.schedule = fit(*found.budget);
    } catch (const Error& error) {
      found.shortage = error.what();
    }
  }
  found.ledger = make_ledger(found.schedule, found.shape);
  return found;
}

// A model runs without a draft head that is broken or does not fit, so it is shown so too.
Inspection inspect_as_it_would_run(const ModelFiles& files, InspectArguments& arguments) {
  int& head_drafts = arguments.engine.speculation.head_drafts;
  if (head_drafts == 0 || !has_draft_head(files.config, files.tensors.get())) {
    return inspect(files, arguments);
  }
  std::string cause;
  try {
    Inspection whole = inspect(files, arguments);
    if (whole.shortage.empty()) return whole;
    cause = whole.shortage;
  } catch (const Error& error) {
    cause = error.what();
  }
  head_drafts = 0;
  Inspection headless = inspect(files, arguments);
  if (headless.shortage.empty()) {
    fmt::print(stderr, "notice: the MTP head is left out, since with it {}\n", cause);
  }
  return headless;
}

Json to_json(const ModelConfig& config, const Inspection& found) {
  const Schedule& schedule = found.schedule;
  const LaunchCost cost = total_cost(found.ledger);
  Json json = describe_schedule(config, schedule);
  json["memory"]["usable"] = found.budget ? Json(*found.budget) : Json();
  json["fits"] = found.budget ? Json(found.shortage.empty()) : Json();
  json["step"] = {{"rows", found.shape.rows()},
                  {"sequences", found.shape.sequences()},
                  {"context", found.shape.context},
                  {"bytes", cost.bytes},
                  {"flops", cost.flops}};
  Json& values = json["values"] = Json::array();
  for (const LedgerEntry& entry : found.ledger.entries) {
    values.push_back(
        {{"name", entry.name},
         {"dtype", is_fp8(entry.format) ? name_of(DType::kFP8) : format_name(entry)},
         {"format", name_of(entry.format)},
         {"shape", entry.shape},
         {"bytes_written", entry.bytes_written},
         {"bytes_read", entry.bytes_read},
         {"kernel", entry.kernel},
         {"kind", entry.kind},
         {"bytes_allocated", entry.bytes_allocated},
         {"reason", entry.reason == WideReason::kNone ? Json() : Json(explain(entry.reason))}});
  }
  return json;
}

std::string describe_memory(const Inspection& found) {
  const Schedule& schedule = found.schedule;
  const Limits& limits = schedule.options.limits;
  const Memory& memory = schedule.memory;
  std::string table = format_table(
      "<><",
      {{"weights", format_bytes(memory.weights)},
       {"cache", format_bytes(memory.cache),
        fmt::format("{} tokens of {}, {} x {} of state", int64_t{limits.pages} * kPageTokens,
                    format_bytes(page_bytes(schedule.plan) / kPageTokens), limits.slots,
                    format_bytes(slot_bytes(schedule.plan)))},
       {"arena", format_bytes(memory.arena), fmt::format("steps of up to {} rows", limits.rows)},
       {"total", format_bytes(memory.total())}});
  if (memory.mapped > 0) {
    table += fmt::format("Besides, {} of n-gram table is mapped from its files and need not fit.\n",
                         format_bytes(memory.mapped));
  }
  if (!found.budget) return table + "No GPU is here; --memory GIB shows what would fit on one.\n";
  if (!found.shortage.empty()) return table + "Here " + found.shortage + ".\n";
  return table + fmt::format("It fits in {}, with a context of {} tokens.\n",
                             format_bytes(*found.budget), limits.context);
}

// A merged weight's name lists all its parts. The table shows the first, and counts the others.
std::string short_name(std::string_view name) {
  const std::string first = without_layer(name.substr(0, name.find('+')));
  const auto others = std::ranges::count(name, '+');
  return others == 0 ? first : fmt::format("{} +{}", first, others);
}

// One line for the entries that differ only in their layer, with their bytes summed.
std::string describe_ledger(const Ledger& ledger) {
  struct Line {
    const LedgerEntry* first;
    int count = 0;
    int64_t written = 0;
    int64_t read = 0;
  };
  std::vector<Line> lines;
  std::map<std::string, size_t> index_of;
  std::set<WideReason> reasons;
  for (const LedgerEntry& entry : ledger.entries) {
    const std::string key = fmt::format("{} {} {} {}", without_layer(entry.name),
                                        format_name(entry), entry.shape, entry.kernel);
    const auto [place, is_new] = index_of.try_emplace(key, lines.size());
    if (is_new) lines.push_back({&entry});
    Line& line = lines[place->second];
    ++line.count;
    line.written += entry.bytes_written;
    line.read += entry.bytes_read;
    if (entry.reason != WideReason::kNone) reasons.insert(entry.reason);
  }

  const auto traffic = [](int64_t bytes) { return bytes == 0 ? "-" : format_bytes(bytes); };
  std::vector<std::vector<std::string>> rows{
      {"name", "count", "kind", "dtype", "shape", "written", "read", "kernel"}};
  for (const auto& [entry, count, written, read] : lines) {
    std::string dtype(format_name(*entry));
    if (const auto reason = reasons.find(entry->reason); reason != reasons.end()) {
      dtype += fmt::format(" [{}]", std::distance(reasons.begin(), reason) + 1);
    }
    rows.push_back({short_name(entry->name), std::to_string(count), std::string(entry->kind), dtype,
                    fmt::to_string(fmt::join(entry->shape, "x")), traffic(written), traffic(read),
                    entry->kernel});
  }
  std::string text = format_table("<><<>>><", rows);
  int note = 0;
  for (const WideReason reason : reasons) text += fmt::format("[{}] {}\n", ++note, explain(reason));
  return text;
}

}  // namespace

int run_inspect(InspectArguments arguments) {
  const ModelFiles files = open_model_description(arguments.model);
  const Inspection found = inspect_as_it_would_run(files, arguments);
  if (arguments.json) {
    print_json(to_json(files.config, found));
    return 0;
  }
  const LaunchCost cost = total_cost(found.ledger);
  print_out(fmt::format(
      "{}, {} layers, {} on {}\n\n{}\n"
      "A step (rows {}, sequences {}, cached tokens {}) moves {} and computes {:.3f} GFLOP:\n\n{}",
      files.config.architecture, files.config.layers.size(), name_of(found.schedule.plan.dtype),
      name_of(found.schedule.options.device), describe_memory(found), found.shape.rows(),
      found.shape.sequences(), found.shape.context, format_bytes(cost.bytes),
      static_cast<double>(cost.flops) * 1e-9, describe_ledger(found.ledger)));
  return 0;
}

}  // namespace strait
