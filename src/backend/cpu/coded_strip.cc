#include "backend/cpu/coded_strip.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/coded_row.h"

namespace strait::cpu {
namespace {

// Each packer takes the codes of one row's step, and writes that row's part of each line.
using CodePacker = void (*)(const uint8_t* codes, int row, std::byte* lines);

template <int kBits>
void pack_integers(const uint8_t* codes, int row, std::byte* lines) {
  constexpr uint32_t kEachByte = 0x01010101;
  std::array<uint32_t, kBits> words{};
#pragma GCC unroll 8
  for (int index = 0; index < kStepQuads; ++index) {
    uint32_t quad = 0;
    std::memcpy(&quad, codes + 4 * index, 4);
    const int line = first_bit(kBits, index) / 8;
    const int shift = first_bit(kBits, index) % 8;
    const int fitting = std::min(kBits, 8 - shift);
    words[line] |= (quad & kEachByte * ((1 << fitting) - 1)) << shift;
    if (fitting < kBits) words[line + 1] |= quad >> fitting & kEachByte * (0xFF >> fitting);
  }
#pragma GCC unroll 8
  for (int line = 0; line < kBits; ++line) {
    std::memcpy(lines + line * kQuadBytes + 4 * row, &words[line], 4);
  }
}

void pack_fp8(const uint8_t* codes, int row, std::byte* lines) {
#pragma GCC unroll 32
  for (int term = 0; term < kStepTerms; ++term)
    lines[fp8_index(row, term)] = std::byte{codes[term]};
}

CodePacker packer_of(const Layout& layout) {
  if (layout.codes == Codes::kE4M3) return pack_fp8;
  static constexpr std::array<CodePacker, 9> kByBits = {
      nullptr,          nullptr,          pack_integers<2>, pack_integers<3>, pack_integers<4>,
      pack_integers<5>, pack_integers<6>, nullptr,          pack_integers<8>};
  return kByBits.at(layout.bits);
}

// A block's scale or offset, which the dtype holds exactly.
void put(float value, DType dtype, int row, std::byte* field) {
  if (dtype == DType::kF32) {
    std::memcpy(field + 4 * row, &value, 4);
    return;
  }
  const uint16_t bits = dtype == DType::kF16 ? std::bit_cast<uint16_t>(static_cast<_Float16>(value))
                                             : float_to_bf16(value);
  std::memcpy(field + 2 * row, &bits, 2);
}

void pack_blocks(const CodedStrip& places, const CodedRow& coded, int row, std::byte* strip) {
  const Layout& layout = places.layout;
  const int64_t stride = places.block_at(layout.block / kStepTerms) - places.block_at(0);
  std::byte* block = strip + places.block_at(0);
  for (int index = 0; index < coded.blocks; ++index, block += stride) {
    put(coded.block_scales[index], layout.block_dtype, row, block);
    std::byte* offsets = block + places.block_offsets();
    if (layout.offsets == Offsets::kZeroPoint) {
      offsets[row] = static_cast<std::byte>(static_cast<int>(coded.block_offsets[index]));
    } else if (layout.offsets != Offsets::kNone) {
      put(coded.block_offsets[index], layout.block_dtype, row, offsets);
    }
  }
}

}  // namespace

void pack_strip(Format format, int columns, std::byte* rows, std::byte* strip) {
  const CodedStrip places{layout_of(format)};
  const Layout& layout = places.layout;
  const int64_t row_bytes = CodedRow::bytes(layout, columns);
  const CodedRow top(layout, columns, rows);
  for (int row = 0; row < kStripWidth; ++row) {
    const CodedRow coded(layout, columns, rows + row * row_bytes);
    if (layout.row_scale) put(*coded.row_scale, DType::kF32, row, strip);
    pack_blocks(places, coded, row, strip);
  }
  const CodePacker pack_codes = packer_of(layout);
  const int groups = places.groups_of_step();
  for (int index = 0; index * kStepTerms < columns; ++index) {
    std::byte* step = strip + places.step_at(index);
    const auto gather = [&](const uint8_t* of_groups, std::byte* target) {
      for (int group = index * groups; group < (index + 1) * groups; ++group) {
        for (int row = 0; row < kStripWidth; ++row) {
          *target++ =
              std::byte{group < top.groups ? of_groups[row * row_bytes + group] : uint8_t{}};
        }
      }
    };
    gather(top.group_scales, step);
    if (layout.has_group_offset_bytes()) gather(top.group_offsets, step + places.group_offsets());

    const int terms = std::min(kStepTerms, columns - index * kStepTerms);
    std::byte* lines = step + places.codes();
    std::array<uint8_t, kStepTerms> padded{};
    for (int row = 0; row < kStripWidth; ++row) {
      const uint8_t* codes = top.codes + row * row_bytes + index * kStepTerms;
      if (terms < kStepTerms) std::copy_n(codes, terms, padded.begin());
      pack_codes(terms < kStepTerms ? padded.data() : codes, row, lines);
    }
  }
}

}  // namespace strait::cpu
