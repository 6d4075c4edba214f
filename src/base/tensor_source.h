#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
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

  // Not 0 if the file scatters each scale's columns over a row, and reading brings them together.
  // It is a hash of their order, so matrices that have the same one can share an input.
  uint64_t column_order = 0;
};

// After a quantised tensor's name, this makes one that only read() knows: an i32 for each column,
// which says where in the input that column belongs.
inline constexpr const char* kColumnOrderSuffix = ".column_order";

// A matrix that stays in its file, for a table of which a step needs a few rows. Several threads
// may use one, and it may outlive its source.
class MappedRows {
 public:
  virtual ~MappedRows() = default;

  // A hint that the row will be read soon.
  virtual void prefetch(int64_t row) const = 0;
  virtual void read(int64_t row, std::span<float> values) const = 0;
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

  // For an n-gram table, or a shard of one. If its dtype is FP8, only this applies its scale.
  virtual std::unique_ptr<const MappedRows> map(const std::string& name) const = 0;

  // A short list of 64-bit integers, which find() does not describe. Empty if it is not stored.
  virtual std::vector<int64_t> integers(const std::string& name) const = 0;
};

}  // namespace strait
