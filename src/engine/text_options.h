#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace strait {

// What a server's flags change about a model's text side.
struct TextOptions {
  std::string chat_template;       // a file, or the template itself; empty for the model's own
  std::string template_variables;  // a JSON object, or empty; a query's own variables win

  // Where the sampling defaults come from: "auto" is the model, "vllm" is nowhere, and anything
  // else is a folder with a generation_config.json. The model's end tokens count in every case.
  std::string generation_config = "auto";
  std::string generation_overrides;  // a JSON object with that file's keys, or empty

  // If nobody speaks of sampling, the commands are greedy and the APIs use temperature 1.
  bool greedy_by_default = false;
  std::optional<uint64_t> seed;  // of the seeds that queries without one are given
};

}  // namespace strait
