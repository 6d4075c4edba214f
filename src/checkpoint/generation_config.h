#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace strait {

// How a model's makers want it sampled. What they leave unsaid is empty.
struct GenerationConfig {
  std::optional<float> temperature;  // 0 if they turn sampling off
  std::optional<int> top_k;          // 0 keeps all
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<int> max_new_tokens;

  // Every eos_token_id of generation_config.json and config.json, ascending. The tokenizer's own
  // end token may be missing from it.
  std::vector<int32_t> stop_tokens;
};

// `path` is as for config_file(). A generation_config.json beside the config is optional.
GenerationConfig read_generation_config(const std::filesystem::path& path);

// Only what the generation_config.json in `folder` says of sampling.
GenerationConfig read_sampling_defaults(const std::filesystem::path& folder);

}  // namespace strait
