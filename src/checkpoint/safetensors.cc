#include "checkpoint/safetensors.h"

#include <algorithm>
#include <deque>
#include <map>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/quote.h"
#include "checkpoint/json_object.h"

namespace strait {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxIntegers = 1 << 16;

class Shards final : public Safetensors {
 public:
  // `promised` names tensors that an index says are in this file.
  void add_file(const fs::path& path, const std::vector<std::string>& promised = {}) {
    const Shard& shard = shards_.emplace_back(path);
    for (const StoredTensor& tensor : shard.tensors) {
      const auto [entry, is_new] = entries_.try_emplace(tensor.name, &shard.file, &tensor);
      if (is_new) continue;
      fail("tensor {} is stored twice, in {} and in {}; download the model again",
           quote(tensor.name), entry->second.file->name(), shard.file.name());
    }
    for (const std::string& name : promised) {
      if (entries_.contains(name)) continue;
      fail("{} lacks tensor {}, which the index puts there; download the model again",
           shard.file.name(), quote(name));
    }
  }

  std::vector<std::string> names() const override {
    std::vector<std::string> names;
    names.reserve(entries_.size());
    for (const Shard& shard : shards_) {
      for (const StoredTensor& tensor : shard.tensors) names.push_back(tensor.name);
    }
    return names;
  }

  const TensorInfo* find(const std::string& name) const override {
    const auto found = entries_.find(name);
    if (found == entries_.end()) return nullptr;
    const auto [file, tensor] = found->second;
    if (!tensor->is_float) {
      fail(
          "tensor {} in {} has the unsupported dtype {}; use an FP8, NVFP4, INT4, GGUF or BF16 "
          "release",
          quote(name), file->name(), quote(tensor->dtype));
    }
    return &tensor->info;
  }

  void read(const std::string& name, int64_t offset, std::span<std::byte> target) const override {
    entries_.at(name).read(offset, target);
  }

  std::unique_ptr<const MappedRows> map(const std::string& name) const override {
    const RawTensor& tensor = entries_.at(name);
    return tensor.map(float_rows(tensor.stored->info.dtype));
  }

  std::vector<int64_t> integers(const std::string& name) const override {
    const std::optional<RawTensor> tensor = find_raw(name);
    if (!tensor) return {};
    if (tensor->dtype() != "I64" || tensor->shape().size() != 1 ||
        tensor->shape()[0] > kMaxIntegers) {
      fail("tensor {} in {} is not a short list of I64; use a release that keeps it exact",
           quote(name), tensor->file->name());
    }
    std::vector<int64_t> numbers(tensor->shape()[0]);
    tensor->read(0, std::as_writable_bytes(std::span(numbers)));
    return numbers;
  }

  std::optional<RawTensor> find_raw(const std::string& name) const override {
    const auto found = entries_.find(name);
    return found == entries_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  struct Shard {
    explicit Shard(const fs::path& path) : file(path), tensors(read_safetensors_header(file)) {}
    InputFile file;
    std::vector<StoredTensor> tensors;
  };

  std::deque<Shard> shards_;  // never moved, for entries_ points into them
  std::unordered_map<std::string_view, RawTensor> entries_;
};

// An index comes from a stranger, and its file names appear in messages.
bool is_within_folder(const std::string& file) {
  const fs::path path = fs::path(file).lexically_normal();
  return !path.empty() && path.is_relative() && *path.begin() != ".." &&
         std::ranges::none_of(file, [](unsigned char c) { return c < ' '; });
}

// The tensors of each file.
std::map<std::string, std::vector<std::string>> read_index(const fs::path& path) {
  const JsonObject index = JsonObject::read(path);
  const auto weight_map = index.object("weight_map");
  if (!weight_map) index.reject("weight_map", "an object");

  std::map<std::string, std::vector<std::string>> shards;
  for (std::string& tensor : weight_map->keys()) {
    shards[weight_map->text(tensor).value_or("")].push_back(std::move(tensor));
  }
  for (const auto& [file, tensors] : shards) {
    if (!is_within_folder(file)) weight_map->reject(tensors[0], "a file in the model's folder");
  }
  return shards;
}

fs::path find_weights(const fs::path& folder) {
  // In the order that transformers tries them.
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (fs::exists(fs::symlink_status(folder / name))) return folder / name;
  }
  const auto holds = [&](std::string_view extension) {
    return std::ranges::any_of(fs::directory_iterator(folder), [&](const auto& entry) {
      return entry.path().extension() == extension;
    });
  };
  if (holds(".safetensors")) {
    fail(
        "{} has .safetensors files but no model.safetensors.index.json; download the index, or "
        "rename a single file to model.safetensors",
        folder.string());
  }
  if (holds(".bin") || holds(".pt") || holds(".pth")) {
    fail(
        "{} has only PyTorch weights (.bin, .pt); download the safetensors release, or convert "
        "them with transformers' save_pretrained()",
        folder.string());
  }
  fail("{} has no model.safetensors or model.safetensors.index.json; download the model's weights",
       folder.string());
}

}  // namespace

void RawTensor::read(int64_t offset, std::span<std::byte> target) const {
  if (offset < 0 || offset > stored->end - stored->begin - std::ssize(target)) {
    throw std::out_of_range("a read goes beyond tensor " + stored->name);
  }
  file->read(stored->begin + offset, target);
}

std::unique_ptr<const MappedRows> RawTensor::map(RowDecoder decode) const {
  const int64_t rows = shape()[0];
  return map_rows(*file, stored->begin, rows, (stored->end - stored->begin) / rows,
                  std::move(decode));
}

std::unique_ptr<Safetensors> open_safetensors(const fs::path& path) {
  const fs::path file = fs::is_directory(path) ? find_weights(path) : path;
  auto source = std::make_unique<Shards>();
  if (file.extension() != ".json") {
    source->add_file(file);
    return source;
  }
  for (const auto& [shard, tensors] : read_index(file)) {
    source->add_file(file.parent_path() / shard, tensors);
  }
  return source;
}

}  // namespace strait
