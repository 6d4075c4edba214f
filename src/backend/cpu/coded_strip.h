#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cpu/panels.h"
#include "base/format.h"

namespace strait::cpu {

// A quad is four terms of each of a strip's rows, a byte each: the operand of a dot product.
inline constexpr int kQuadBytes = 4 * kStripWidth;
inline constexpr int kStepQuads = kStepTerms / 4;

// Where things lie in a strip of a quantised matrix. It has the bytes of kStripWidth packed rows,
// in the order in which a kernel needs them, and each field has an element for each row:
//
//   strip:  row scales, block...
//   block:  block scales, block offsets, step...
//   step:   group scales of each group, group offsets, codes
//
// Integer codes fill `bits` lines of kQuadBytes. Byte i of each line, low line first, forms a
// stream of bits that has the code for byte i of each quad: see first_bit(). For FP8 see
// fp8_index().
struct CodedStrip {
  Layout layout;

  constexpr int groups_of_step() const { return layout.group > 0 ? kStepTerms / layout.group : 0; }

  // From the start of a block.
  constexpr int block_offsets() const {
    return layout.block > 0 ? kStripWidth * size_of(layout.block_dtype) : 0;
  }
  constexpr int block_header() const {
    if (layout.offsets == Offsets::kZeroPoint) return block_offsets() + kStripWidth;
    return block_offsets() * (layout.offsets == Offsets::kNone ? 1 : 2);
  }

  // From the start of a step.
  constexpr int group_offsets() const { return groups_of_step() * kStripWidth; }
  constexpr int codes() const {
    return group_offsets() * (layout.has_group_offset_bytes() ? 2 : 1);
  }
  constexpr int step_bytes() const { return codes() + layout.bits * kQuadBytes; }

  // From the start of the strip: a step, and the block that it is in.
  constexpr int64_t step_at(uint32_t step) const {
    const int64_t blocks = layout.block > 0 ? step / (layout.block / kStepTerms) + 1 : 0;
    return (layout.row_scale ? kStripWidth * sizeof(float) : 0) + blocks * block_header() +
           int64_t{step} * step_bytes();
  }
  constexpr int64_t block_at(uint32_t step) const {
    if (layout.block == 0) return 0;
    return step_at(step - step % (layout.block / kStepTerms)) - block_header();
  }
};

// Where a quad's code starts in its stream of bits. The two halves of a step take turns.
constexpr int first_bit(int bits, int quad) { return bits * (quad % 4 * 2 + quad / 4); }

// Where an FP8 code lies among a step's. A line has four terms: in the low bytes of its 16-bit
// words the first two, and in the high bytes the last two.
constexpr int fp8_index(int row, int term) {
  return term / 4 * kQuadBytes + 2 * (term % 2 * kStripWidth + row) + term / 2 % 2;
}

// Consecutive strips of one group of a matrix, in whole panels.
struct Strips {
  const PackedMatrix& matrix;
  int group;
  int first;
  int count;

  const std::byte* operator[](int index) const { return matrix.strip(group, first + index); }
};

// Packs kStripWidth consecutive CodedRows.
void pack_strip(Format format, int columns, std::byte* rows, std::byte* strip);

}  // namespace strait::cpu
