#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/tensor_source.h"
#include "checkpoint/config.h"
#include "engine/sizing.h"

namespace strait {

struct ModelName {
  std::string name;  // on the hub, or a folder, or a config file
  std::string revision = "main";
  bool dummy_weights = false;
  std::string quantisation;  // as --quantization names it; empty for none
};

// A model's files on this machine.
struct ModelFiles {
  std::filesystem::path path;  // a folder, or a lone config file
  ModelConfig config;
  std::unique_ptr<TensorSource> tensors;  // null for dummy weights
};

// For a model that is going to run. It downloads weights only once the config says that they fit.
ModelFiles open_model(const ModelName& model, const EngineOptions& options);

// For a model that is only described: the config, and the tensors' headers of a local folder.
ModelFiles open_model_description(const ModelName& model);

}  // namespace strait
