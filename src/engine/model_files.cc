#include "engine/model_files.h"

#include <algorithm>
#include <functional>
#include <optional>

#include "backend/backend.h"
#include "base/error.h"
#include "base/format_bytes.h"
#include "checkpoint/gguf/config.h"
#include "checkpoint/gguf/tensors.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/hub/names.h"
#include "checkpoint/quantised/checkpoint.h"
#include "checkpoint/quantised/on_load.h"

namespace strait {
namespace {

namespace fs = std::filesystem;

// Empty if the name is one for the hub.
std::optional<fs::path> local_path(const std::string& name) {
  fs::path path = name;
  if (path.extension() == ".safetensors") {
    fail("{} is only a part of a model; name the folder that holds it and config.json", name);
  }
  std::error_code ignored;
  if (fs::exists(path, ignored)) return path;
  if (path.extension() == ".json" || !hub::is_repo_name(name)) {
    fail(
        "there is no file or folder '{}'; give a model's folder or GGUF file, or its name on the "
        "hub as ORG/NAME",
        name);
  }
  return std::nullopt;
}

bool holds(const fs::path& path, std::string_view extension) {
  return fs::is_directory(path) &&
         std::ranges::any_of(fs::directory_iterator(path), [&](const fs::directory_entry& entry) {
           return entry.path().extension() == extension;
         });
}

// The file that a name stands for, downloaded if need be. Empty if it is no GGUF model.
std::optional<fs::path> gguf_path(const ModelName& model,
                                  const std::function<void(const fs::path&)>& preview = {}) {
  std::error_code ignored;
  const size_t colon = model.name.find(':');
  const std::string repo = model.name.substr(0, colon);
  if (colon != std::string::npos && hub::is_repo_name(repo) && !fs::exists(model.name, ignored)) {
    return fetch_snapshot(
        {repo, model.revision, HubFiles::kGguf, model.name.substr(colon + 1), preview});
  }
  fs::path path = model.name;
  if (gguf::is_gguf(path)) return path;
  if (fs::is_directory(path, ignored) && !fs::exists(path / "config.json", ignored) &&
      holds(path, ".gguf")) {
    fail("{} is a folder of GGUF files; name one of them", model.name);
  }
  return std::nullopt;
}

ModelFiles open_gguf(const fs::path& path, const ModelName& model) {
  if (!model.config_overrides.empty()) {
    fail("--hf-overrides changes a config.json, and a GGUF file has none; use the model's folder");
  }
  const auto file = std::make_shared<const gguf::Container>(path);
  ModelFiles files{path, gguf::read_config(*file), nullptr, file, model.dummy_weights};
  // Dummy weights have the file's types, unless --quantization names another.
  if (!model.dummy_weights || model.quantisation.empty()) {
    files.tensors = gguf::open_tensors(file, files.config);
  }
  return files;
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

// Applies --quantization: to the tensors, or else to those that the config implies.
ModelFiles quantised(ModelFiles files, const ModelName& model) {
  if (model.quantisation.empty()) return files;
  if (files.tensors && is_computable(model.quantisation)) {
    files.tensors = quantise_on_load(std::move(files.tensors), model.quantisation);
  } else {
    files.tensors.reset();
    files.config.recipe = named_recipe(model.quantisation);
  }
  return files;
}

// Throws unless the model fits its device. A table that does not fit only makes it slower.
void check_memory(const ModelFiles& files, EngineOptions options) {
  options.speculation.head_drafts = 0;  // it need not fit, and the load says if it is left out
  const Schedule schedule = prepare_schedule(files.config, files.tensors.get(), options);
  const Memory& memory = schedule.memory;
  if (memory.mapped == 0) return;
  const int64_t taken = schedule.options.device == Device::kCpu ? memory.weights + memory.arena : 0;
  const int64_t left = probe_device(Device::kCpu).value_or(DeviceInfo{}).free_bytes - taken;
  if (memory.mapped <= left) return;
  fmt::print(stderr,
             "The n-gram table takes {} and {} of main memory is left for it, so its rows will be "
             "read from the disk as they are needed; keep the model on a fast SSD\n",
             format_bytes(memory.mapped), format_bytes(std::max<int64_t>(left, 0)));
}

// Whether a stand-in for a GGUF file holds all that describes the model.
bool holds_description(const fs::path& stand_in) {
  try {
    return gguf::Container(stand_in).find("rope_freqs.weight") == nullptr;
  } catch (const Error&) {
    return false;  // its header may be longer than the part that was fetched
  }
}

// Empty if it is no GGUF model. Of a large one on the hub, only the headers are fetched.
std::optional<ModelFiles> describe_gguf(const ModelName& model) {
  struct Enough {};
  std::optional<ModelFiles> files;
  try {
    const auto file = gguf_path(model, [&](const fs::path& stand_in) {
      if (!holds_description(stand_in)) return;
      files = open_gguf(stand_in, model);  // which keeps it open once it is removed
      throw Enough();
    });
    if (file) files = open_gguf(*file, model);
    return files;
  } catch (const Enough&) {
    return files;
  }
}

// `check` sees what is known of a model from the hub before its weights are downloaded.
ModelFiles fetch_and_open(const ModelName& model,
                          const std::function<void(const ModelFiles&)>& check) {
  const auto preview = [&](const fs::path& stand_in) {
    if (holds_description(stand_in)) check(quantised(open_gguf(stand_in, model), model));
  };
  if (const auto file = gguf_path(model, preview)) return quantised(open_gguf(*file, model), model);
  std::optional<fs::path> path = local_path(model.name);
  if (!path) {
    check(open_model_description(model));
    path = fetch(model, HubFiles::kText);
  }
  const ModelConfig config = read_config(*path, model.config_overrides);
  if (!fs::is_directory(*path)) {
    fail("{} is a config without weights; name the model's folder, or add --load-format dummy",
         model.name);
  }
  return quantised({*path, config, open_checkpoint(*path, config)}, model);
}

}  // namespace

GenerationConfig ModelFiles::generation_config() const {
  return gguf ? gguf::read_generation_config(gguf->keys()) : read_generation_config(path);
}

ModelFiles open_model(const ModelName& model, const EngineOptions& options) {
  if (model.dummy_weights) {
    ModelFiles files = open_model_description(model);
    if (model.needs_tokenizer && !files.gguf && !local_path(model.name)) {
      files.path = fetch(model, HubFiles::kTokenizer);
    }
    return files;
  }
  if (!model.quantisation.empty()) check_computable(model.quantisation);
  bool checked = false;
  ModelFiles files = fetch_and_open(model, [&](const ModelFiles& described) {
    check_memory(described, options);
    checked = true;
  });
  if (!checked && files.config.ple_layers() > 0) check_memory(files, options);
  return files;
}

ModelFiles open_model_description(const ModelName& model) {
  if (auto files = describe_gguf(model)) return quantised(std::move(*files), model);
  const std::optional<fs::path> local = local_path(model.name);
  const fs::path path = local ? *local : fetch(model, HubFiles::kConfig);
  ModelFiles files{path, read_config(path, model.config_overrides)};
  if (local && !model.dummy_weights && holds(path, ".safetensors")) {
    files.tensors = open_checkpoint(path, files.config);
  }
  return quantised(std::move(files), model);
}

}  // namespace strait
