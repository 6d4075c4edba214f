#pragma once

#include <cstring>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/coded_row.h"
#include "checkpoint/quantised/recipe.h"
#include "checkpoint/safetensors.h"

namespace strait {

// Consecutive CodedRows in memory, and which rows of their matrix they are.
struct CodedRows {
  Layout layout;
  int columns;
  int64_t first;
  int count;
  std::byte* memory;

  CodedRow operator[](int64_t index) const {
    return {layout, columns, memory + index * CodedRow::bytes(layout, columns)};
  }
};

// A quantised matrix. Several threads may decode at once, each a few rows at a time.
struct QuantisedMatrix {
  using Decoder = std::function<void(const CodedRows& rows)>;

  TensorInfo info;
  Decoder decode;
  // Only where info.column_order is not 0: for each decoded column, its place in the stored row.
  std::function<std::vector<int32_t>()> column_order;

  // As TensorSource::read().
  void read(int64_t offset, std::span<std::byte> target) const;
  void read_column_order(int64_t offset, std::span<std::byte> target) const;
};

// The stored tensors of one module. What a decoder does not take stays in the checkpoint's list,
// where the model reports it.
class StoredModule {
 public:
  StoredModule(const Safetensors& files, const Recipe& recipe, std::string name)
      : files_(files), recipe_(recipe), name_(std::move(name)) {}

  const Recipe& recipe() const { return recipe_; }
  const Rule* rule(Codes codes) const { return recipe_.rule_for(name_, codes); }

  bool has(std::string_view part) const;

  // Each throws unless the tensor is there, with such a dtype.
  RawTensor take(std::string_view part, std::initializer_list<std::string_view> dtypes);
  RawTensor take_floats(std::string_view part) { return take(part, {"F32", "BF16", "F16"}); }
  // Also has two axes of a sane size.
  RawTensor take_matrix(std::string_view part, std::initializer_list<std::string_view> dtypes);
  // Also is one float.
  RawTensor take_scalar(std::string_view part);

  // The scale of activations, if there is one. No kernel needs its value.
  std::optional<RawTensor> take_input_scale();

  const std::vector<const StoredTensor*>& taken() const { return taken_; }

 private:
  const Safetensors& files_;
  const Recipe& recipe_;
  std::string name_;
  std::vector<const StoredTensor*> taken_;
};

// One for each way to store a matrix. All checks but those of a matrix's bulk happen here.
QuantisedMatrix open_fp8(StoredModule& module);
QuantisedMatrix open_nvfp4(StoredModule& module);
QuantisedMatrix open_int4_rows(StoredModule& module);     // compressed-tensors
QuantisedMatrix open_int4_columns(StoredModule& module);  // GPTQ and AWQ

// For a matrix whose columns have the groups that `indices` lists (g_idx). It was decoded as if
// each `group` neighbours shared a scale, and the result has its columns sorted to make that true.
QuantisedMatrix sorted_by_group(QuantisedMatrix matrix, const RawTensor& indices, int group);

// Throws: "tensor NAME", then `cause`.
[[noreturn]] void reject(const RawTensor& tensor, std::string_view cause);
void require_shape(const RawTensor& tensor, const std::vector<int64_t>& shape);
bool is_scalar(const RawTensor& tensor);

// `count` bytes, from `offset` on.
std::vector<uint8_t> read_bytes(const RawTensor& tensor, int64_t offset, int64_t count);
// `count` numbers, from the `first` on. Throws unless they are finite.
std::vector<float> read_scales(const RawTensor& tensor, int64_t first, int64_t count);

// Gives each of a word's eight nibbles a byte, the lowest first.
inline void spread_nibbles(const uint8_t* word, uint8_t* codes) {
  uint32_t packed = 0;
  std::memcpy(&packed, word, sizeof(packed));
  uint64_t bits = packed;
  bits = (bits | bits << 16) & 0x0000FFFF0000FFFF;
  bits = (bits | bits << 8) & 0x00FF00FF00FF00FF;
  bits = (bits | bits << 4) & 0x0F0F0F0F0F0F0F0F;
  std::memcpy(codes, &bits, sizeof(bits));
}

// Fills the codes from a row-major tensor of two a byte, the first in the low half.
void read_nibble_rows(const RawTensor& tensor, const CodedRows& rows);

}  // namespace strait
