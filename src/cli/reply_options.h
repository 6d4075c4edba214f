#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/generation_config.h"

namespace strait {

// What the flags of `chat` and `generate` ask of a reply. The model's defaults fill in the rest.
struct ReplyOptions {
  GenerationConfig generation;
  std::optional<uint64_t> seed;
  std::vector<std::string> stops;
  std::optional<bool> thinking;
};

}  // namespace strait
