#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/tensor_source.h"
#include "checkpoint/config.h"

namespace strait {

// The headers of a hybrid model's checkpoint, to record plans whose weights differ in dtype. Its
// tensors hold zeros.
class FakeCheckpoint : public TensorSource {
 public:
  explicit FakeCheckpoint(const ModelConfig& config);

  // Of every tensor that has `part` in its name.
  void set_dtype(std::string_view part, DType dtype);
  void set_column_order(std::string_view part, uint64_t order);

  std::vector<std::string> names() const override;
  const TensorInfo* find(const std::string& name) const override;
  void read(const std::string& name, int64_t offset, std::span<std::byte> target) const override;
  std::unique_ptr<const MappedRows> map(const std::string&) const override { return nullptr; }
  std::vector<int64_t> integers(const std::string&) const override { return {}; }

 private:
  std::map<std::string, TensorInfo> tensors_;
};

}  // namespace strait
