#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/format.h"

namespace strait {

// One row of a quantised matrix on its way from a file to a back end: a byte for each code, and an
// f32 for each wide scale. A loader writes it and a back end packs it, so neither knows the other.
// A field that the layout lacks has no elements.
struct CodedRow {
  float* row_scale;
  float* block_scales;
  float* block_offsets;
  uint8_t* group_scales;
  uint8_t* group_offsets;
  uint8_t* codes;
  int blocks;
  int groups;

  // `memory` is aligned for floats, and has bytes() of room.
  STRAIT_PORTABLE CodedRow(const Layout& layout, int columns, std::byte* memory)
      : blocks(block_count(layout, columns)), groups(group_count(layout, columns)) {
    row_scale = reinterpret_cast<float*>(memory);
    block_scales = row_scale + (layout.row_scale ? 1 : 0);
    block_offsets = block_scales + blocks;
    group_scales =
        reinterpret_cast<uint8_t*>(block_offsets + (layout.offsets != Offsets::kNone ? blocks : 0));
    group_offsets = group_scales + groups;
    codes = group_offsets + (layout.has_group_offset_bytes() ? groups : 0);
  }

  // A multiple of 4, so that rows can follow one another.
  STRAIT_PORTABLE static constexpr int64_t bytes(const Layout& layout, int columns) {
    const int floats = (layout.row_scale ? 1 : 0) +
                       block_count(layout, columns) * (layout.offsets != Offsets::kNone ? 2 : 1);
    const int small = group_count(layout, columns) * (layout.has_group_offset_bytes() ? 2 : 1);
    return int64_t{4} * floats + round_up(small + columns, 4);
  }

 private:
  STRAIT_PORTABLE static constexpr int block_count(const Layout& layout, int columns) {
    return layout.block > 0 ? ceil_div(columns, layout.block) : 0;
  }
  STRAIT_PORTABLE static constexpr int group_count(const Layout& layout, int columns) {
    return layout.group > 0 ? columns / layout.group : 0;
  }
};

// The numbers that a row stands for, one for each element of `values`.
void dequantise(Format format, const std::byte* row, std::span<float> values);

}  // namespace strait
