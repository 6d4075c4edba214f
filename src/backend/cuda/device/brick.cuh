#pragma once

#include <utility>

#include "backend/cuda/device/bit_tricks.cuh"
#include "backend/cuda/device/brick_order.cuh"
#include "plan/cuda_packing.h"

namespace strait::cuda {

// A lane's share of a brick, as exact bf16 numbers. Pairs must be known at compile time.
template <Format kFormat>
class BrickShare {
 public:
  static constexpr Bricks kBricks{layout_of(kFormat)};
  static constexpr Codes kCodes = kBricks.layout.codes;
  static constexpr int kBits = kBricks.layout.bits;
  static constexpr Offsets kOffsets = kBricks.layout.offsets;
  static constexpr int kBytes = kBricks.bytes();
  static constexpr int kBlock = kBricks.layout.block;
  static constexpr int kGroup = kBricks.layout.group;
  static constexpr int kScaleColumns = kGroup > 0 ? kGroup : kBlock;
  // Whether two bricks side by side have the same block scales.
  static constexpr bool kSharesBlocks = layout_of(kFormat).block > Bricks::kColumns;
  static constexpr int kZero = kCodes == Codes::kIq4 ? 128 : kBricks.layout.zero;
  static constexpr bool kHasZero = kZero != 0 || kOffsets == Offsets::kZeroPoint;
  static constexpr bool kHasOffsets = kOffsets == Offsets::kBlock || kOffsets == Offsets::kTwoLevel;

  STRAIT_DEVICE static constexpr BrickOrder order() { return {kCodes, kBits}; }

  STRAIT_DEVICE explicit BrickShare(const std::byte* brick, unsigned lane = lane_id())
      : record_(reinterpret_cast<const uint8_t*>(brick) + kCodeBytes + lane / 4 * kRecordBytes) {
    load_runs(reinterpret_cast<const uint32_t*>(brick), lane);
  }

  // (value + zero()) * 2^(lift - 133)
  STRAIT_DEVICE uint32_t tiny_pair(int p) const {
    if constexpr (kCodes == Codes::kIq4) {
      // The table's halves are its negative and its positive entries; the wrong half gives zeros.
      // The logic unit is the limit here, so what can be is written for the multiplier.
      const uint32_t codes = words_[p / 4] >> p / 2 % 2 * 16;
      const uint32_t negative = permute(in_register(kIq4Sizes<0>), kIq4Sizes<4>, codes);
      const uint32_t positive =
          permute(in_register(kIq4Sizes<8>), kIq4Sizes<12>, codes * in_register(-1U) - 1);
      const uint32_t bytes = positive + 0x80808080 - negative;
      const uint32_t odd = permute(bytes, 0, 0x4341);
      return p % 2 == 1 ? odd : bytes + odd * in_register(-256U);
    } else {
      uint32_t pair = 0;
      uint32_t mask = 0;
#pragma unroll
      for (int bit = 0; bit < kBits; ++bit) {
        const auto move_of = [&](int which) {
          const BrickOrder::Place place = order().place(p, 0, which);
          return std::pair(place.word, place.bit - order().target(p / 2, which));
        };
        mask |= twice(1 << order().target(p / 2, bit));
        if (bit + 1 < kBits && move_of(bit + 1) == move_of(bit)) continue;
        const auto [word, down] = move_of(bit);
        pair |= (down >= 0 ? words_[word] >> down : words_[word] << -down) & std::exchange(mask, 0);
      }
      return pair;
    }
  }

  // value / kPairUnit, since no bf16 is large enough to make whole numbers of tiny ones.
  static constexpr float kPairUnit = 64;
  STRAIT_DEVICE uint32_t pair(int p) const {
    const float shift = zero(8 * p) / -kPairUnit;  // it has at most 8 bits
    return fma_pairs(tiny_pair(p), twice_two_to(127 - order().lift(p / 2)),
                     (__float_as_uint(shift) >> 16) * twice(1));
  }

  // The pair's weights, rounded to bf16.
  STRAIT_DEVICE uint32_t weights(int p) const {
    const float2 values = unpack(pair(p));
    return pack(fmaf(values.x, pair_scale(8 * p), offset(8 * p)),
                fmaf(values.y, pair_scale(8 * p), offset(8 * p)));
  }

  STRAIT_DEVICE float zero(unsigned column) const {
    return kOffsets == Offsets::kZeroPoint ? record_[kBlockOffsetsAt + block_of(column)] : kZero;
  }

  STRAIT_DEVICE float pair_scale(unsigned column) const {
    return block_scale(column) * kPairUnit * group_scale(column);
  }
  // Only the product of a block's and a group's factor is as the format has it: a power of two
  // moves between them wherever that saves instructions.
  STRAIT_DEVICE float block_scale(unsigned column) const {
    return wide(0, column) * (kGroupScales == GroupScales::kE4M3 ? 256 : kNibbles ? 0x1p24F : 1);
  }
  STRAIT_DEVICE float group_scale(unsigned column) const {
    if constexpr (kGroup == 0) {
      return 1;
    } else if constexpr (kGroupScales == GroupScales::kE4M3) {
      return __half2float(__ushort_as_half(group_byte(kGroupScalesAt, column) << 7 & 0xBF80));
    } else if constexpr (kNibbles) {
      return nibble(column, 0x0F);
    } else {
      return group_byte(kGroupScalesAt, column);
    }
  }

  STRAIT_DEVICE float offset(unsigned column) const {
    return kHasOffsets ? block_offset(column) * group_offset(column) : 0;
  }
  STRAIT_DEVICE float block_offset(unsigned column) const {
    return wide(kBlockOffsetsAt, column) * (kNibbles ? 0x1p20F : 1);
  }
  STRAIT_DEVICE float group_offset(unsigned column) const {
    if constexpr (kOffsets != Offsets::kTwoLevel) {
      return 1;
    } else if constexpr (kNibbles) {
      return nibble(column, 0xF0);
    } else {
      return static_cast<uint8_t>(group_byte(kGroupOffsetsAt, column));
    }
  }

 private:
  static constexpr DType kWide = kBricks.layout.block_dtype;
  static constexpr int kCodeBytes = kBricks.code_bytes();
  static constexpr int kRecordBytes = kBricks.record_bytes();
  static constexpr GroupScales kGroupScales = kBricks.layout.group_scales;
  static constexpr bool kNibbles = kGroupScales == GroupScales::kNibbles;
  static constexpr int kBlockOffsetsAt = kBricks.block_offsets_at();
  static constexpr int kGroupScalesAt = kBricks.group_scales_at();
  static constexpr int kGroupOffsetsAt = kBricks.group_offsets_at();

  // The positive entries come backwards, since a code's complement looks them up.
  template <int kFirst>
  static constexpr uint32_t kIq4Sizes = [] {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i)
      bytes |= (kFirst < 8 ? -kIq4Values[kFirst + i] : kIq4Values[23 - kFirst - i]) << 8 * i;
    return bytes;
  }();

  template <int kFirst = 0>
  STRAIT_DEVICE void load_runs(const uint32_t* brick, unsigned lane) {
    constexpr int kWords = order().run_of(kFirst);
    struct alignas(4 * kWords) Run {
      uint32_t at[kWords];
    };
    const Run run = *reinterpret_cast<const Run*>(brick + order().word_at(lane, kFirst));
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[kFirst + i] = run.at[i];
    if constexpr (kFirst + kWords < kBits) load_runs<kFirst + kWords>(brick, lane);
  }

  STRAIT_DEVICE static int block_of(unsigned column) {
    return kBlock == Bricks::kColumns ? 0 : column / kBlock;
  }

  STRAIT_DEVICE int8_t group_byte(int field_at, unsigned column) const {
    return static_cast<int8_t>(record_[field_at + column / kGroup]);
  }

  // As a subnormal f16, which is the masked byte times 2^-24. Neighbours share a load and a mask.
  STRAIT_DEVICE float nibble(unsigned column, uint32_t mask) const {
    const uint32_t two = reinterpret_cast<const uint16_t*>(record_ + kGroupScalesAt)[column / 32];
    const uint32_t halves = permute(two, 0, 0x4140) & twice(mask);
    const auto& pair = reinterpret_cast<const __half2&>(halves);
    return column / 16 % 2 == 0 ? __low2float(pair) : __high2float(pair);
  }

  STRAIT_DEVICE float wide(int field_at, unsigned column) const {
    using Wide =
        std::conditional_t<kWide == DType::kF32, float,
                           std::conditional_t<kWide == DType::kF16, __half, __nv_bfloat16>>;
    if constexpr (kBlockOffsetsAt == 2 && kHasOffsets) {
      // The scale and the offset share a load.
      const auto both = *reinterpret_cast<const __half2*>(record_);
      static_assert(kWide == DType::kF16);
      return field_at == 0 ? __low2float(both) : __high2float(both);
    } else {
      return reinterpret_cast<const Wide*>(record_ + field_at)[block_of(column)];
    }
  }

  const uint8_t* record_;
  uint32_t words_[kBits];
};

}  // namespace strait::cuda
