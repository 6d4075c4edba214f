#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "base/tensor_source.h"
#include "checkpoint/mapped_rows.h"
#include "checkpoint/safetensors_header.h"

namespace strait {

// A stored tensor of any dtype. It is valid as long as its Safetensors.
struct RawTensor {
  const InputFile* file;
  const StoredTensor* stored;

  std::string_view dtype() const { return stored->dtype; }
  const std::vector<int64_t>& shape() const { return stored->info.shape; }

  // Throws rather than read beyond the tensor.
  void read(int64_t offset, std::span<std::byte> target) const;

  // Of a matrix that has rows.
  std::unique_ptr<const MappedRows> map(RowDecoder decode) const;
};

// Its find() throws for a tensor that is not BF16, F16 or F32.
class Safetensors : public TensorSource {
 public:
  virtual std::optional<RawTensor> find_raw(const std::string& name) const = 0;
};

// Opens one .safetensors file, an index of several, or a folder that holds either. It checks every
// header against its file and reads no tensor yet. Tensors are read with pread: back ends repack
// them, and mapped pages would count a second time in the process's memory.
std::unique_ptr<Safetensors> open_safetensors(const std::filesystem::path& path);

}  // namespace strait
