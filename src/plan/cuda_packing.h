#pragma once

#include "base/format.h"

namespace strait {

// How the GPU holds an FP8 matrix: row-major codes, padded to whole
// blocks, and then the f32 scales of all rows for the first block, for the second, and so on.
struct Fp8Rows {
  static constexpr int kBlock = 128;

  int rows;  // of all groups, with padding
  int columns;

  STRAIT_PORTABLE constexpr int stride() const { return round_up(columns, kBlock); }
  STRAIT_PORTABLE constexpr int64_t code_at(int row, int column) const {
    return int64_t{row} * stride() + column;
  }
  STRAIT_PORTABLE constexpr int64_t scale_at(int row, int block) const {
    return code_at(rows, 0) + 4 * (int64_t{block} * rows + row);
  }
  constexpr int64_t bytes() const { return scale_at(0, stride() / kBlock); }
};

constexpr bool is_bricks(Format format) { return format != Format::kFloat && !is_fp8(format); }

// Whether Hopper's direct kernel can read such a matrix.
constexpr bool suits_direct_kernel(Format format, DType dtype, bool has_fp8_input) {
  return has_fp8_input || is_bricks(format) || (format == Format::kFloat && dtype == DType::kBF16);
}

// How it holds any other quantised matrix: as bricks of 8 rows by 128 columns, row of bricks after
// row of bricks. A brick is its codes, in the order in which a warp's lanes want them, and then a
// record of scales for each row. Wide scales that span more than a brick are repeated in each.
struct Bricks {
  static constexpr int kRows = 8;
  static constexpr int kColumns = 128;

  Layout layout;

  STRAIT_PORTABLE constexpr explicit Bricks(Layout stored) : layout(stored) {
    if (layout.row_scale) layout.block_dtype = DType::kF32;
    if (layout.row_scale || layout.block > kColumns) layout.block = kColumns;
  }

  STRAIT_PORTABLE constexpr int blocks() const { return kColumns / layout.block; }
  STRAIT_PORTABLE constexpr int groups() const {
    return layout.group > 0 ? kColumns / layout.group : 0;
  }

  // Where each field starts in a record. The block scales come first.
  STRAIT_PORTABLE constexpr int block_offsets_at() const {
    return blocks() * size_of(layout.block_dtype);
  }
  STRAIT_PORTABLE constexpr int group_scales_at() const {
    return block_offsets_at() + (layout.offsets == Offsets::kNone        ? 0
                                 : layout.offsets == Offsets::kZeroPoint ? blocks()
                                                                         : block_offsets_at());
  }
  STRAIT_PORTABLE constexpr int group_offsets_at() const { return group_scales_at() + groups(); }
  STRAIT_PORTABLE constexpr int record_bytes() const {
    return round_up(group_offsets_at() + (layout.has_group_offset_bytes() ? groups() : 0), 4);
  }

  STRAIT_PORTABLE constexpr int code_bytes() const { return kColumns * layout.bits; }
  STRAIT_PORTABLE constexpr int bytes() const { return code_bytes() + kRows * record_bytes(); }

  // Where the bricks of `row`, a multiple of kRows, start.
  constexpr int64_t row_at(int row, int columns) const {
    return int64_t{row} / kRows * ceil_div(columns, kColumns) * bytes();
  }
};

}  // namespace strait
