#include "checkpoint/generation_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "checkpoint/config.h"
#include "checkpoint/json_object.h"

namespace strait {
namespace {

std::optional<float> bounded(const JsonObject& json, std::string_view key, double low,
                             double high) {
  const auto value = json.number(key);
  if (!value) return std::nullopt;
  if (*value < low || *value > high) json.reject(key, fmt::format("from {} to {}", low, high));
  return static_cast<float>(*value);
}

void read_sampling(const JsonObject& json, GenerationConfig& config) {
  config.temperature = bounded(json, "temperature", 0, 100);
  if (!json.flag("do_sample").value_or(true)) config.temperature = 0;
  // Both 0 and -1 are in use for "off".
  if (const auto top_k = json.integer("top_k")) config.top_k = std::max(*top_k, 0);
  config.top_p = bounded(json, "top_p", 0, 1);
  config.min_p = bounded(json, "min_p", 0, 1);
  config.repetition_penalty = bounded(json, "repetition_penalty", 0.01, 100);
  config.presence_penalty = bounded(json, "presence_penalty", -2, 2);
  config.frequency_penalty = bounded(json, "frequency_penalty", -2, 2);
  config.max_new_tokens = json.integer("max_new_tokens");
  if (config.max_new_tokens.value_or(1) < 1) json.reject("max_new_tokens", "a positive number");
}

void add_stop_tokens(const JsonObject& json, std::vector<int32_t>& tokens) {
  for (const int64_t id : json.integers("eos_token_id").value_or(std::vector<int64_t>{})) {
    if (!std::in_range<int32_t>(id)) json.reject("eos_token_id", "token ids");
    if (id >= 0) tokens.push_back(static_cast<int32_t>(id));  // some files say -1 for none
  }
}

}  // namespace

GenerationConfig read_generation_config(const std::filesystem::path& path) {
  GenerationConfig config;
  std::vector<int32_t>& stops = config.stop_tokens;

  std::filesystem::path file = config_file(path);
  const JsonObject model = JsonObject::read(file);
  add_stop_tokens(model, stops);
  if (const auto text = model.object("text_config")) add_stop_tokens(*text, stops);

  if (std::filesystem::exists(file.replace_filename("generation_config.json"))) {
    const JsonObject generation = JsonObject::read(file);
    read_sampling(generation, config);
    add_stop_tokens(generation, stops);
  }

  std::ranges::sort(stops);
  stops.erase(std::unique(stops.begin(), stops.end()), stops.end());
  return config;
}

GenerationConfig read_sampling_defaults(const std::filesystem::path& folder) {
  GenerationConfig config;
  read_sampling(JsonObject::read(folder / "generation_config.json"), config);
  return config;
}

}  // namespace strait
