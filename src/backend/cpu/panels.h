#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "plan/cpu_kernels.h"

namespace strait::cpu {

// A strip holds a few rows of a matrix term by term, so that one vector load feeds many columns of
// a product. A panel is two strips; reading them side by side gives a core two streams from memory.
inline constexpr int kPanelStrips = 2;
inline constexpr int kStripWidth = kPanelWidth / kPanelStrips;

// BF16 keeps two terms of a row together, as dot-product instructions take them.
constexpr int terms_together(DType dtype) { return dtype == DType::kBF16 ? 2 : 1; }

// Where element (row, term) lies among `width` rows that are stored term by term.
constexpr int64_t interleaved_index(DType dtype, int row, int term, int width) {
  const int together = terms_together(dtype);
  return int64_t{term - term % together} * width + row * together + term % together;
}

// A weight as strips, each group's after the last one's. Zeros pad the terms to pairs, and a
// group's rows to whole panels. A quantised matrix has strips as coded_strip.h describes them, and
// its `dtype` is that of the numbers that a float tile would get from them.
struct PackedMatrix {
  PackedMatrix(const Weight& weight, std::byte* data)
      : data(data),
        dtype(weight.quantised() ? DType::kF32 : weight.dtype),
        format(weight.format),
        rows(weight.rows),
        depth(round_up(weight.columns, 2)),
        strips(round_up(weight.rows, kPanelWidth) / kStripWidth),
        term_bytes(kStripWidth * size_of(dtype)),
        strip_bytes_(weight.quantised() ? cpu_weight_bytes(weight) / weight.groups / strips
                                        : int64_t{depth} * term_bytes) {}

  int64_t strip_bytes() const { return strip_bytes_; }

  // A strip is too short for the hardware's prefetchers to get up to speed on. So a group has all
  // its panels' first strips and then the second ones, which makes two long streams.
  int64_t stream_bytes() const { return strips / kPanelStrips * strip_bytes_; }
  std::byte* strip(int64_t group, int index) const {
    return data + (group * kPanelStrips + index % kPanelStrips) * stream_bytes() +
           index / kPanelStrips * strip_bytes_;
  }

  std::byte* data;
  DType dtype;
  Format format;
  int rows;
  int depth;
  int strips;  // of one group
  int term_bytes;

 private:
  int64_t strip_bytes_;
};

}  // namespace strait::cpu
