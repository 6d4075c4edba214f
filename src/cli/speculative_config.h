#pragma once

#include <string>

#include "engine/sizing.h"

namespace strait {

// Reads the JSON of vLLM's --speculative-config. What Strait has no use for gets a notice on
// standard error, since the output is the same without it.
Speculation read_speculative_config(const std::string& text);

}  // namespace strait
