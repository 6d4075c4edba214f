#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/load_flags.h"
#include "cli/vllm_flags.h"
#include "server/settings.h"

namespace strait {

struct ServeArguments : LoadArguments {
  server::Settings server;
  std::vector<std::string> names;  // that the model is served under

  Claims claims;
  std::vector<std::string> notices;
};

// Empty if the words only ask for help, which it prints. Throws an Error if they are malformed.
std::optional<ServeArguments> read_serve_flags(std::span<const std::string> words);

}  // namespace strait
