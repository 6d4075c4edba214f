#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace strait::reference {

using Floats = std::span<const float>;

// A value or a weight as row-major floats, whatever its dtype.
struct Table {
  int64_t rows = 0;
  int64_t width = 0;
  std::vector<float> data;

  Table() = default;
  Table(int64_t row_count, int64_t row_width)
      : rows(row_count), width(row_width), data(row_count * row_width) {}

  std::span<float> operator[](int64_t row) { return std::span(data).subspan(row * width, width); }
  Floats operator[](int64_t row) const { return std::span(data).subspan(row * width, width); }
};

// Piece `index` of a row that is cut into pieces of `size`: a head, or an expert's share.
template <class T>
std::span<T> piece(std::span<T> row, int64_t index, int64_t size) {
  return row.subspan(index * size, size);
}

}  // namespace strait::reference
