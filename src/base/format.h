#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/dtype.h"
#include "base/portable.h"

namespace strait {

// How a matrix's numbers are held. Every file format that Strait reads maps onto one of these
// without changing a value.
enum class Format : uint8_t {
  kFloat,  // plain numbers, of the DType beside it
  kFp8,
  kFp8Block,
  kNvfp4,
  kMxfp4,
  kInt4G128,
  kInt4G32,
  kInt4G32F16,
  kInt4G32F32,
  kQ8_0,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ2K,
  kQ3K,
  kQ4K,
  kQ5K,
  kQ6K,
  kIq4Nl,
  kIq4Xs,
};

// What a code stands for.
enum class Codes : uint8_t {
  kInteger,  // itself, less the layout's `zero`
  kIq4,      // an entry of kIq4Values
  kE2M1,
  kE4M3,
};

// What a group's scale byte holds.
enum class GroupScales : uint8_t {
  kNone,
  kInt8,
  kNibbles,  // the scale in the low half, the multiplier of the block's offset in the high half
  kE4M3,
};

enum class Offsets : uint8_t {
  kNone,
  kBlock,      // + block_offset
  kTwoLevel,   // + block_offset * group_offset
  kZeroPoint,  // - block_scale * block_offset, which is then an integer from 0 to 16
};

// weight = row_scale * (block_scale * group_scale * value(code) + offset), without the factors that
// a layout lacks. Groups and blocks are runs of a row. Kernels are templates over these fields.
struct Layout {
  Codes codes = Codes::kInteger;
  int bits = 0;
  int zero = 0;
  int block = 0;                    // columns; 0 if there are no block scales
  DType block_dtype = DType::kF16;  // that holds block scales and offsets exactly
  int group = 0;                    // columns; 0 if there are no group scales
  GroupScales group_scales = GroupScales::kNone;
  Offsets offsets = Offsets::kNone;
  bool row_scale = false;

  STRAIT_PORTABLE constexpr bool has_group_offset_bytes() const {
    return offsets == Offsets::kTwoLevel && group_scales != GroupScales::kNibbles;
  }

  // A row's length is a multiple of this. Only an FP8 row may end in part of a block.
  STRAIT_PORTABLE constexpr int column_multiple() const {
    return codes == Codes::kE4M3 ? 1 : block > group ? block : group;
  }
};

struct FormatInfo {
  std::string_view name;
  Layout layout;
};

// In the order of Format.
inline constexpr auto kFormats = [] {
  using enum Codes;
  using enum Offsets;
  constexpr DType kF16 = DType::kF16;
  constexpr DType kBF16 = DType::kBF16;
  constexpr DType kF32 = DType::kF32;
  constexpr GroupScales kBytes = GroupScales::kInt8;
  constexpr GroupScales kNoGroups = GroupScales::kNone;
  return std::to_array<FormatInfo>({
      {"float", {}},
      {"fp8", {.codes = kE4M3, .bits = 8, .row_scale = true}},
      {"fp8_block", {kE4M3, 8, 0, 128, kF32}},
      {"nvfp4", {kE2M1, 4, 0, 0, kF16, 16, GroupScales::kE4M3, kNone, true}},
      {"mxfp4", {kE2M1, 4, 0, 32, kBF16}},
      {"int4_g128", {kInteger, 4, 0, 128, kF32, 0, kNoGroups, kZeroPoint}},
      {"int4_g32", {kInteger, 4, 0, 32, kBF16, 0, kNoGroups, kZeroPoint}},
      {"int4_g32_f16", {kInteger, 4, 0, 32, kF16, 0, kNoGroups, kZeroPoint}},
      {"int4_g32_f32", {kInteger, 4, 0, 32, kF32, 0, kNoGroups, kZeroPoint}},
      {"q8_0", {kInteger, 8, 128, 32, kF16}},
      {"q4_0", {kInteger, 4, 8, 32, kF16}},
      {"q4_1", {kInteger, 4, 0, 32, kF16, 0, kNoGroups, kBlock}},
      {"q5_0", {kInteger, 5, 16, 32, kF16}},
      {"q5_1", {kInteger, 5, 0, 32, kF16, 0, kNoGroups, kBlock}},
      {"q2_k", {kInteger, 2, 0, 256, kF16, 16, GroupScales::kNibbles, kTwoLevel}},
      {"q3_k", {kInteger, 3, 4, 256, kF16, 16, kBytes}},
      {"q4_k", {kInteger, 4, 0, 256, kF16, 32, kBytes, kTwoLevel}},
      {"q5_k", {kInteger, 5, 0, 256, kF16, 32, kBytes, kTwoLevel}},
      {"q6_k", {kInteger, 6, 32, 256, kF16, 16, kBytes}},
      {"iq4_nl", {kIq4, 4, 0, 32, kF16}},
      {"iq4_xs", {kIq4, 4, 0, 256, kF16, 32, kBytes}},
  });
}();

constexpr std::string_view name_of(Format format) {
  return kFormats[static_cast<size_t>(format)].name;
}

constexpr Layout layout_of(Format format) { return kFormats[static_cast<size_t>(format)].layout; }

constexpr bool is_fp8(Format format) { return layout_of(format).codes == Codes::kE4M3; }

inline constexpr std::array<int8_t, 16> kIq4Values = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                      1,    13,   25,  38,  53,  69,  89,  113};

// The bytes of a row with its codes and scales packed tightly.
constexpr int64_t packed_row_bytes(Format format, int64_t columns) {
  const Layout layout = layout_of(format);
  int64_t bytes = ceil_div<int64_t>(columns * layout.bits, 8) + (layout.row_scale ? 4 : 0);
  if (layout.block > 0) {
    const int scale = size_of(layout.block_dtype);
    const int offset = layout.offsets == Offsets::kNone        ? 0
                       : layout.offsets == Offsets::kZeroPoint ? 1
                                                               : scale;
    bytes += ceil_div<int64_t>(columns, layout.block) * (scale + offset);
  }
  if (layout.group > 0) bytes += columns / layout.group * (layout.has_group_offset_bytes() ? 2 : 1);
  return bytes;
}

}  // namespace strait
