#pragma once

#include "base/format.h"

namespace strait {

// How the GPU holds a quantised matrix: as bricks of 8 rows by 128 columns, row of bricks after row
// of bricks. A brick is its codes, in the order in which a warp's lanes want them, and then a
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
};

}  // namespace strait
