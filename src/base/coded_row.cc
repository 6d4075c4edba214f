#include "base/coded_row.h"

#include <algorithm>

namespace strait {
namespace {

float value_of(const Layout& layout, uint8_t code) {
  switch (layout.codes) {
    case Codes::kInteger:
      break;
    case Codes::kIq4:
      return kIq4Values[code];
    case Codes::kE2M1: {
      static constexpr std::array<float, 8> kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
      return code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8];
    }
    case Codes::kE4M3:
      return fp8_to_float(code);
  }
  return static_cast<float>(code - layout.zero);
}

float group_scale(const Layout& layout, const CodedRow& row, int column) {
  if (layout.group == 0) return 1;
  const uint8_t byte = row.group_scales[column / layout.group];
  if (layout.group_scales == GroupScales::kE4M3) return fp8_to_float(byte);
  if (layout.group_scales == GroupScales::kNibbles) return static_cast<float>(byte & 15);
  return static_cast<int8_t>(byte);
}

float offset(const Layout& layout, const CodedRow& row, int column) {
  if (layout.offsets == Offsets::kNone) return 0;
  const float of_block = row.block_offsets[column / layout.block];
  if (layout.offsets == Offsets::kBlock) return of_block;
  if (layout.offsets == Offsets::kZeroPoint) {
    return -row.block_scales[column / layout.block] * of_block;
  }
  const int group = column / layout.group;
  return of_block * static_cast<float>(layout.has_group_offset_bytes()
                                           ? row.group_offsets[group]
                                           : row.group_scales[group] >> 4);
}

}  // namespace

void dequantise(Format format, const std::byte* row, std::span<float> values) {
  constexpr int kRun = 16;  // divides every group and block
  const Layout layout = layout_of(format);
  const auto columns = static_cast<int>(values.size());
  const CodedRow coded(layout, columns, const_cast<std::byte*>(row));
  const float of_row = layout.row_scale ? *coded.row_scale : 1;
  for (int first = 0; first < columns; first += kRun) {
    const float scale = (layout.block > 0 ? coded.block_scales[first / layout.block] : 1) *
                        group_scale(layout, coded, first);
    const float shift = offset(layout, coded, first);
    for (int i = first; i < std::min(first + kRun, columns); ++i) {
      values[i] = of_row * (scale * value_of(layout, coded.codes[i]) + shift);
    }
  }
}

}  // namespace strait
