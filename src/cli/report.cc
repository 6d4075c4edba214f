#include "cli/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/console.h"

namespace strait {

Json describe_schedule(const ModelConfig& config, const Schedule& schedule) {
  const Limits& limits = schedule.options.limits;
  const Memory& memory = schedule.memory;
  return {{"architecture", config.architecture},
          {"dtype", name_of(schedule.plan.dtype)},
          {"device", name_of(schedule.options.device)},
          {"limits",
           {{"context", limits.context},
            {"rows", limits.rows},
            {"sequences", limits.sequences},
            {"pages", limits.pages},
            {"slots", limits.slots}}},
          {"memory",
           {{"weights", memory.weights},
            {"cache", memory.cache},
            {"arena", memory.arena},
            {"total", memory.total()},
            {"mapped", memory.mapped},
            {"page", page_bytes(schedule.plan)},
            {"slot", slot_bytes(schedule.plan)}}}};
}

void print_json(const Json& json) { print_out(json.dump(2) + "\n"); }

std::string_view name_of(Device device) { return device == Device::kCpu ? "cpu" : "cuda"; }

LaunchCost total_cost(const Ledger& ledger) {
  LaunchCost total;
  for (const LaunchCost& cost : ledger.launches) {
    total.bytes += cost.bytes;
    total.flops += cost.flops;
  }
  return total;
}

std::string format_table(std::string_view alignments,
                         const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(alignments.size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      text += alignments[i] == '<' ? fmt::format("{:<{}}  ", row[i], widths[i])
                                   : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string without_layer(std::string_view name) {
  if (constexpr std::string_view kPass = "mtp.pass"; name.starts_with(kPass)) {
    return fmt::format("{}{}", kPass, name.substr(name.find('.', kPass.size())));
  }
  if (name.starts_with("mtp.")) return std::string(name);
  constexpr std::string_view kLayers = "layers.";
  const size_t start = name.find(kLayers);
  if (start == std::string_view::npos) return std::string(name);
  return std::string(name.substr(name.find('.', start + kLayers.size()) + 1));
}

}  // namespace strait
