#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/block_types.h"
#include "checkpoint/gguf/metadata.h"

namespace strait::gguf {

// A tensor as a file holds it. If Strait reads its type, all of its bytes lie within the file.
struct Tensor {
  std::string name;
  std::vector<int64_t> shape;  // outermost first, which is the reverse of the file's order
  uint32_t type_id = 0;
  const InputFile* file = nullptr;
  int64_t offset = 0;

  int64_t size() const;
  int64_t columns() const { return shape.empty() ? 1 : shape.back(); }

  // Throws if it is one that Strait does not read.
  const BlockType& type() const;

  // All of its numbers. For small tensors.
  std::vector<float> floats() const;

  // Throws, saying what is wrong with the tensor.
  [[noreturn]] void reject(std::string_view cause) const;
};

// A GGUF file, or all the files of a split one. It checks every header against its file and reads
// no tensor yet.
class Container {
 public:
  // `path` may be any file of a split model.
  explicit Container(const std::filesystem::path& path);

  const Metadata& keys() const { return *keys_; }
  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  // Null if there is no such tensor.
  const Tensor* find(const std::string& name) const;
  // Throws if there is none.
  const Tensor& at(const std::string& name) const;

 private:
  Metadata add_file(const std::string& path);

  std::vector<std::unique_ptr<InputFile>> files_;
  std::optional<Metadata> keys_;  // of the first file
  std::map<std::string, Tensor> tensors_;
};

// By its name or, as Ollama's files have no extension, by its first bytes.
bool is_gguf(const std::filesystem::path& path);

}  // namespace strait::gguf
