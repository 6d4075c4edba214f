#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/cpu_kernels.h"

namespace strait::cpu {

// A panel holds a few rows of a matrix term by term, so that one vector load feeds many columns of
// a product. BF16 keeps two terms of a row together, as dot-product instructions take them.
constexpr int terms_together(DType dtype) { return dtype == DType::kBF16 ? 2 : 1; }

// Where element (row, term) lies in a panel of `width` rows.
constexpr int64_t panel_index(DType dtype, int row, int term, int width = kPanelWidth) {
  const int together = terms_together(dtype);
  return int64_t{term - term % together} * width + row * together + term % together;
}

// A weight as panels, each group's after the last one's. Rows and terms are padded with zeros.
struct PackedMatrix {
  PackedMatrix(const Weight& weight, std::byte* data)
      : data(data),
        dtype(weight.dtype),
        rows(weight.rows),
        depth(round_up(weight.columns, 2)),
        panels(ceil_div(weight.rows, kPanelWidth)),
        term_bytes(kPanelWidth * size_of(weight.dtype)) {}

  std::byte* panel(int64_t group, int index) const {
    return data + (group * panels + index) * depth * term_bytes;
  }

  std::byte* data;
  DType dtype;
  int rows;
  int depth;
  int panels;  // of one group
  int term_bytes;
};

}  // namespace strait::cpu
