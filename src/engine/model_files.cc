#include "engine/model_files.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/quantised/checkpoint.h"
#include "checkpoint/quantised/on_load.h"

namespace strait {
namespace {

namespace fs = std::filesystem;

// Empty if the name is one for the hub.
std::optional<fs::path> local_path(const std::string& name) {
  fs::path path = name;
  if (path.extension() == ".gguf") {
    fail("{} is a GGUF file, which Strait cannot read; use the model's safetensors release", name);
  }
  if (path.extension() == ".safetensors") {
    fail("{} is only a part of a model; name the folder that holds it and config.json", name);
  }
  std::error_code ignored;
  if (fs::exists(path, ignored)) return path;
  if (path.extension() == ".json" || !is_hub_name(name)) {
    fail(
        "there is no file or folder '{}'; give a model's folder, or its name on the hub as "
        "ORG/NAME",
        name);
  }
  return std::nullopt;
}

bool has_safetensors(const fs::path& path) {
  return fs::is_directory(path) &&
         std::ranges::any_of(fs::directory_iterator(path), [](const fs::directory_entry& entry) {
           return entry.path().extension() == ".safetensors";
         });
}

fs::path fetch(const ModelName& model, HubFiles files) {
  try {
    return fetch_snapshot({model.name, model.revision, files});
  } catch (const Error& error) {
    // A mistyped folder, such as models/qwen, has the form of a name on the hub.
    const fs::path parent = fs::path(model.name).parent_path();
    if (files != HubFiles::kConfig || !(parent.empty() || fs::is_directory(parent))) throw;
    fail("there is no folder '{}', and {}", model.name, error.what());
  }
}

// Applies --quantization: to the tensors, or if there are none to what the config implies.
ModelFiles quantised(ModelFiles files, const ModelName& model) {
  if (model.quantisation.empty()) return files;
  if (files.tensors) {
    files.tensors = quantise_on_load(std::move(files.tensors), model.quantisation);
  } else {
    files.config.recipe = named_recipe(model.quantisation);
  }
  return files;
}

}  // namespace

ModelFiles open_model(const ModelName& model, const EngineOptions& options) {
  if (model.dummy_weights) return open_model_description(model);
  if (!model.quantisation.empty()) check_computable(model.quantisation);
  std::optional<fs::path> path = local_path(model.name);
  if (!path) {
    prepare_schedule(open_model_description(model).config, nullptr, options);
    path = fetch(model, HubFiles::kText);
  }
  const ModelConfig config = read_config(*path);
  if (!fs::is_directory(*path)) {
    fail("{} is a config without weights; name the model's folder, or add --load-format dummy",
         model.name);
  }
  return quantised({*path, config, open_checkpoint(*path, config)}, model);
}

ModelFiles open_model_description(const ModelName& model) {
  const std::optional<fs::path> local = local_path(model.name);
  const fs::path path = local ? *local : fetch(model, HubFiles::kConfig);
  ModelFiles files{path, read_config(path)};
  if (local && !model.dummy_weights && has_safetensors(path)) {
    files.tensors = open_checkpoint(path, files.config);
  }
  return quantised(std::move(files), model);
}

}  // namespace strait
