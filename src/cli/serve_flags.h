#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/vllm_flags.h"
#include "engine/model_files.h"
#include "engine/sizing.h"
#include "engine/text_options.h"
#include "server/settings.h"

namespace strait {

struct ServeArguments {
  ModelName model{.needs_tokenizer = true};
  EngineOptions engine = kServerOptions;
  TextOptions text;
  server::Settings server;
  std::vector<std::string> names;  // that the model is served under
  int max_waiting = 4096;

  Claims claims;
  std::vector<std::string> notices;
};

// Empty if the words only ask for help, which it prints. Throws an Error if they are malformed.
std::optional<ServeArguments> read_serve_flags(std::span<const std::string> words);

}  // namespace strait
