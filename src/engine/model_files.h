#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/tensor_source.h"
#include "checkpoint/config.h"
#include "checkpoint/generation_config.h"
#include "engine/sizing.h"

namespace strait {

namespace gguf {
class Container;
}

struct ModelName {
  std::string name;  // ORG/NAME or ORG/NAME:TAG on the hub, a folder, a GGUF file or a config file
  std::string revision = "main";
  bool dummy_weights = false;
  std::string quantisation;      // as --quantization names it; empty for none
  bool needs_tokenizer = false;  // even with dummy weights
  std::string config_overrides;  // as read_config() takes them
};

// A model's files on this machine.
struct ModelFiles {
  std::filesystem::path path;  // a folder, a GGUF file or a lone config file
  ModelConfig config;
  std::unique_ptr<TensorSource> tensors;        // null if the config alone decides their formats
  std::shared_ptr<const gguf::Container> gguf;  // null for any other kind of checkpoint
  bool dummy_weights = false;

  // What an engine loads its weights from. Null for dummy weights.
  const TensorSource* weights() const { return dummy_weights ? nullptr : tensors.get(); }

  GenerationConfig generation_config() const;
};

// For a model that is going to run. It downloads weights only once their config says that they
// fit, and notes on standard error if main memory cannot hold an n-gram table.
ModelFiles open_model(const ModelName& model, const EngineOptions& options);

// For a model that is only described: the config, and the tensors' headers of a local folder.
// Of a large GGUF file on the hub it fetches only the start, so no tensor may be loaded from that.
ModelFiles open_model_description(const ModelName& model);

}  // namespace strait
