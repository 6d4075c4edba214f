#pragma once

#include <filesystem>
#include <memory>

#include "base/tensor_source.h"
#include "checkpoint/config.h"

namespace strait {

// As open_safetensors(), but the codes and scales of each quantised module X appear as the one
// tensor X.weight. find() throws for a module that is malformed, so one that is not needed is no
// obstacle.
std::unique_ptr<TensorSource> open_checkpoint(const std::filesystem::path& path,
                                              const ModelConfig& config);

}  // namespace strait
