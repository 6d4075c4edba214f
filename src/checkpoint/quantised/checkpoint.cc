#include "checkpoint/quantised/checkpoint.h"

#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "checkpoint/quantised/module.h"
#include "checkpoint/tensor_name.h"

namespace strait {
namespace {

using Opener = QuantisedMatrix (*)(StoredModule&);

// Null unless the tensor holds the codes of a module.
Opener opener_for(std::string_view name, std::string_view dtype) {
  if (name.ends_with(".qweight")) return open_int4_columns;
  if (name.ends_with(".weight_packed")) return dtype == "U8" ? open_nvfp4 : open_int4_rows;
  if (!name.ends_with(".weight")) return nullptr;
  return dtype == "F8_E4M3" ? open_fp8 : dtype == "U8" ? open_nvfp4 : nullptr;
}

class Checkpoint final : public TensorSource {
 public:
  Checkpoint(std::unique_ptr<Safetensors> files, const Recipe& recipe) : files_(std::move(files)) {
    for (const std::string& name : files_->names()) {
      const RawTensor tensor = *files_->find_raw(name);
      const Opener open = opener_for(name, tensor.dtype());
      if (open == nullptr) continue;
      ngram_table_of(name).empty() ? add(tensor, open, recipe) : add_table(tensor, recipe);
    }
  }

  std::vector<std::string> names() const override {
    std::vector<std::string> names;
    for (std::string& name : files_->names()) {
      if (!parts_.contains(name)) names.push_back(std::move(name));
    }
    for (const auto& [name, module] : modules_) names.push_back(name);
    return names;
  }

  const TensorInfo* find(const std::string& name) const override {
    if (const auto table = tables_.find(name); table != tables_.end()) return &table->second.info;
    const auto found = modules_.find(name);
    if (found == modules_.end()) return parts_.contains(name) ? nullptr : files_->find(name);
    const Module& module = found->second;
    if (!module.error.empty()) throw Error(module.error);
    return &module.matrix.info;
  }

  void read(const std::string& name, int64_t offset, std::span<std::byte> target) const override {
    if (name.ends_with(kColumnOrderSuffix)) {
      const Module& module = modules_.at(name.substr(0, name.rfind('.')));
      return module.matrix.read_column_order(offset, target);
    }
    const auto found = modules_.find(name);
    if (found == modules_.end()) return files_->read(name, offset, target);
    const Module& module = found->second;
    if (!module.error.empty()) throw Error(module.error);
    module.matrix.read(offset, target);
  }

  std::unique_ptr<const MappedRows> map(const std::string& name) const override {
    const auto table = tables_.find(name);
    if (table == tables_.end()) return files_->map(name);
    return files_->find_raw(name)->map(fp8_rows(table->second.scale));
  }

  std::vector<int64_t> integers(const std::string& name) const override {
    return files_->integers(name);
  }

 private:
  struct Fp8Table {
    TensorInfo info;
    float scale;
  };

  struct Module {
    QuantisedMatrix matrix;
    std::string error;
  };

  void add(const RawTensor& codes, Opener open, const Recipe& recipe) {
    const std::string& stored_name = codes.stored->name;
    const std::string name = stored_name.substr(0, stored_name.rfind('.'));
    StoredModule stored(*files_, recipe, name);
    Module& module = modules_[name + ".weight"];
    try {
      if (stored.has("weight") + stored.has("weight_packed") + stored.has("qweight") > 1) {
        reject(codes, "is one of two that hold the same module's weights");
      }
      module.matrix = open(stored);
    } catch (const Error& error) {
      module.error = error.what();
    }
    for (const StoredTensor* part : stored.taken()) parts_.insert(part->name);
  }

  // All the shards of a table share one scale, whatever the recipe says of other modules.
  void add_table(const RawTensor& codes, const Recipe& recipe) {
    const std::string& name = codes.stored->name;
    if (codes.dtype() != "F8_E4M3") reject(codes, "is an n-gram table in neither floats nor FP8");
    const RawTensor scale = StoredModule(*files_, recipe, std::string(ngram_table_of(name)))
                                .take_scalar("weight_scale");
    parts_.insert(scale.stored->name);
    tables_[name] = {{DType::kFP8, codes.shape()}, read_scales(scale, 0, 1)[0]};
  }

  std::unique_ptr<Safetensors> files_;
  std::unordered_map<std::string, Fp8Table> tables_;
  std::unordered_map<std::string, Module> modules_;
  std::unordered_set<std::string_view> parts_;  // the stored tensors that modules_ stand for
};

}  // namespace

std::unique_ptr<TensorSource> open_checkpoint(const std::filesystem::path& path,
                                              const ModelConfig& config) {
  const Recipe none;
  return std::make_unique<Checkpoint>(open_safetensors(path),
                                      config.recipe ? *config.recipe : none);
}

}  // namespace strait
