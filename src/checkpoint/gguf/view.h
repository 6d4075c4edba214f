#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "base/tensor_source.h"
#include "checkpoint/gguf/container.h"

namespace strait::gguf {

// A stored tensor, with NVFP4's scale for each of the matrices in it, or for all of them.
struct Part {
  const Tensor* tensor;
  std::vector<float> scales{1};
};

// Where a row of a view is stored. The rows of a vector are its elements.
struct Place {
  int64_t row;
  size_t part = 0;
};
using RowMap = std::function<Place(int64_t row)>;

// One of the tensors that the model asks for, made of rows of stored ones.
class View {
 public:
  using Transform = float (*)(const Tensor& tensor, float stored);

  // Keeps the stored type. Of two parts that differ only in the bits of a code, the narrower is
  // widened; any other difference is an error.
  static View matrix(std::vector<int64_t> shape, std::vector<Part> parts, RowMap rows);

  // Reads as f32, whatever the stored type.
  static View small(std::vector<int64_t> shape, const Tensor& tensor, RowMap elements,
                    Transform transform = nullptr);

  const TensorInfo& info() const { return info_; }

  // As TensorSource::read().
  void read(int64_t offset, std::span<std::byte> target) const;

  // As TensorSource::map(), for a matrix that is a stored tensor's rows in their own order.
  std::unique_ptr<const MappedRows> map() const;

 private:
  int64_t row_bytes() const;
  void read_small(int64_t first, std::span<std::byte> target) const;
  void decode(Place first, int64_t count, std::byte* target) const;

  TensorInfo info_;
  std::vector<Part> parts_;
  RowMap rows_;
  bool is_small_ = false;
  Transform transform_ = nullptr;
};

}  // namespace strait::gguf
