#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/format.h"

namespace strait {

struct TensorInfo {
  DType dtype = DType::kBF16;
  std::vector<int64_t> shape;  // in weights, however the file packs them
  Format format = Format::kFloat;
  bool fp8_input = false;  // the checkpoint asks for W8A8
};

// The tensors that a checkpoint stores.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual std::vector<std::string> names() const = 0;

  // Null if there is no such tensor.
  virtual const TensorInfo* find(const std::string& name) const = 0;

  // Copies the tensor's bytes from `offset` on. Several threads may call it at once.
  // A quantised tensor reads as one CodedRow after another, and only in whole rows.
  virtual void read(const std::string& name, int64_t offset, std::span<std::byte> target) const = 0;
};

}  // namespace strait
