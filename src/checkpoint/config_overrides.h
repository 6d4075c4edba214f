#pragma once

#include <string>

#include "checkpoint/json_object.h"

namespace strait {

// Merges --hf-overrides, a JSON object or nothing, into a config.json. Recipes state a model's
// keys where the transformers of their day kept them, so each goes to where this config has it.
JsonObject apply_overrides(const JsonObject& config, const std::string& overrides);

}  // namespace strait
