#pragma once

#include <filesystem>
#include <memory>

#include "base/dtype.h"
#include "checkpoint/json_object.h"

namespace strait {

class Recipe;

// From the quantization_config of `config`, else from the file that ModelOpt or AutoGPTQ leaves
// beside `config_file`. Null if there is neither. Throws for a scheme that Strait cannot run.
std::shared_ptr<const Recipe> read_recipe(const JsonObject& config,
                                          const std::filesystem::path& config_file, DType dtype);

}  // namespace strait
