#pragma once

#include "base/coded_row.h"
#include "base/random.h"

namespace strait {

// Makes the rows of a quantised dummy matrix, the same on the host and on a device. Codes and
// scales all vary, and the weights have a mean near 0 and about the deviation that is asked for.
struct DummyCodes {
  Layout layout;
  int columns;
  uint64_t seed;
  float unit;  // a power of two, so that small multiples of it are exact in any scale's dtype
  int block_rows = 1;  // that have the same block scales

  // Writes the elements `first`, `first + step`, ... of each field of a row.
  STRAIT_PORTABLE void fill(int64_t row, const CodedRow& target, int first, int step) const {
    const uint64_t row_seed = random_bits(seed, row);
    const uint64_t block_seed = random_bits(seed, row - row % block_rows);
    const auto draw = [&](int field, int index, int count) {
      return static_cast<int>((random_bits(row_seed + field, index) >> 32) % count);
    };
    const auto scale = [&](uint64_t of) { return unit * static_cast<float>(24 + (of >> 32) % 17); };
    const bool own_offsets =
        layout.offsets == Offsets::kBlock || layout.offsets == Offsets::kTwoLevel;
    const int levels = 1 << layout.bits;
    if (layout.row_scale && first == 0) *target.row_scale = scale(random_bits(row_seed, 0));
    for (int i = first; i < target.blocks; i += step) {
      // Signs take turns, so that codes which are not centred on 0 give no common drift.
      const float sign = layout.codes != Codes::kE4M3 && draw(1, i, 2) == 0 ? -1.0F : 1.0F;
      target.block_scales[i] = sign * scale(random_bits(block_seed + 2, i));
      if (own_offsets)
        target.block_offsets[i] = -target.block_scales[i] * static_cast<float>(levels) / 2;
      if (layout.offsets == Offsets::kZeroPoint)
        target.block_offsets[i] = static_cast<float>(6 + draw(3, i, 4));
    }
    for (int i = first; i < target.groups; i += step) {
      const int size = 6 + draw(4, i, 5);
      const int offset = size - draw(5, i, 2);
      if (layout.has_group_offset_bytes()) target.group_offsets[i] = offset;
      target.group_scales[i] = layout.group_scales == GroupScales::kE4M3      ? 0x4C + draw(4, i, 8)
                               : layout.group_scales == GroupScales::kNibbles ? size | offset << 4
                               : own_offsets || draw(5, i, 2) == 0            ? size
                                                                              : -size;
    }
    for (int i = first; i < columns; i += step) {
      const int code = draw(6, i, levels);
      // Mostly the top four binades of E4M3, without its NaN; now and then the subnormals.
      const int magnitude = draw(7, i, 16) == 0 ? code & 0x1F : 0x5F + (code & 0x1F);
      target.codes[i] = layout.codes == Codes::kE4M3 ? (code & 0x80) | magnitude : code;
    }
  }
};

}  // namespace strait
