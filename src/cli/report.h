#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "plan/ledger.h"

// What the reports of `inspect` and `bench` share.
namespace strait {

using Json = nlohmann::ordered_json;

// The model, the device, the limits and the memory.
Json describe_schedule(const ModelConfig& config, const Schedule& schedule);
void print_json(const Json& json);

std::string_view name_of(Device device);
LaunchCost total_cost(const Ledger& ledger);

// Lines up rows of cells. `alignments` has '<' or '>' for each column.
std::string format_table(std::string_view alignments,
                         const std::vector<std::vector<std::string>>& rows);

// "layers.3.gdn.z" gives "gdn.z", under which a table folds the layers together.
std::string without_layer(std::string_view name);

}  // namespace strait
