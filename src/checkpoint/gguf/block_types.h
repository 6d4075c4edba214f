#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/coded_row.h"

namespace strait::gguf {

// How a tensor's numbers are stored: rows of whole blocks, or plain floats as blocks of one.
struct BlockType {
  uint32_t id;
  std::string_view name;
  int weights = 0;  // of a block; 0 if Strait knows only the type's name
  int bytes = 0;
  Format format = Format::kFloat;
  DType dtype = DType::kBF16;  // of plain floats

  // Writes all of `row` but its row scale, which GGUF keeps in another tensor. Null for floats.
  void (*decode)(const std::byte* blocks, int count, const CodedRow& row) = nullptr;

  bool supported() const { return weights > 0; }
  int64_t row_bytes(int64_t columns) const { return columns / weights * bytes; }
};

// Null if the id is not one of GGUF's.
const BlockType* find_block_type(uint32_t id);

}  // namespace strait::gguf
