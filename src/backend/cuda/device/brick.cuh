#pragma once

#include <utility>

#include "backend/cuda/device/bit_tricks.cuh"
#include "backend/cuda/device/brick_order.cuh"
#include "backend/cuda/device/tensor_cores.cuh"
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
  static constexpr bool kSharesBlocks =
      layout_of(kFormat).row_scale || layout_of(kFormat).block > Bricks::kColumns;
  static constexpr int kZero = kCodes == Codes::kIq4 ? 128 : kBricks.layout.zero;
  static constexpr bool kHasZero = kZero != 0 || kOffsets == Offsets::kZeroPoint;
  static constexpr bool kHasOffsets = kOffsets == Offsets::kBlock || kOffsets == Offsets::kTwoLevel;
  static constexpr bool kIsShifted = kHasZero || kHasOffsets;

  STRAIT_DEVICE static constexpr BrickOrder order() { return {kCodes, kBits}; }

  // In a loop, what changes goes into `further`, so that each address is worked out only once.
  STRAIT_DEVICE explicit BrickShare(const std::byte* brick, unsigned lane = lane_id(),
                                    int further = 0)
      : record_(brick + kCodeBytes + lane / 4 * kRecordBytes), further_(further) {
    load_runs(brick, lane);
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
    } else if constexpr (kCodes == Codes::kE2M1) {
      const uint32_t word = words_[order().place(p, 0, 0).word];
      const int field = p / 2 % 4;
      const uint32_t turned = __funnelshift_l(word, word, 6);
      // One product moves the fourth code's bits by three distances, and none of its terms meet.
      const uint32_t fourth = (turned & twice(0b11011)) * (1 << 3 | 1 << 8 | 1 << 14);
      return (field < 2 ? word << 3 * field : field == 2 ? turned : fourth) & twice(0x81C0);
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

  // A step of a tile, from its upper and its lower brick.
  STRAIT_DEVICE static Fragment tiny_step(const BrickShare (&halves)[2], int step) {
    return {halves[0].tiny_pair(2 * step), halves[1].tiny_pair(2 * step),
            halves[0].tiny_pair(2 * step + 1), halves[1].tiny_pair(2 * step + 1)};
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

  // For quick_weights(): the scale at a column, and its zero point or offset, as two bf16.
  STRAIT_DEVICE uint32_t factors(unsigned column) const {
    const float scale = pair_scale(column);
    if constexpr (kOffsets == Offsets::kZeroPoint) return pack(scale, zero(column) / -kPairUnit);
    return pack(scale, kHasOffsets ? fmaf(scale, kMiddle / kPairUnit, offset(column)) : 0);
  }

  // In two instructions for seven, at the price of rounding the factors too. Codes count from the
  // middle of their range, so that the offset is small and its rounding adds little.
  STRAIT_DEVICE uint32_t quick_weights(int p, uint32_t factors) const {
    const uint32_t second = both_high(factors);
    const uint32_t shift = kOffsets == Offsets::kZeroPoint
                               ? second
                               : twice(__float_as_uint(kMiddle / -kPairUnit) >> 16);
    const uint32_t values = fma_pairs(tiny_pair(p), twice_two_to(127 - order().lift(p / 2)), shift);
    return kHasOffsets ? fma_pairs(values, both_low(factors), second)
                       : fma_pairs(values, both_low(factors));
  }

  STRAIT_DEVICE float zero(unsigned column) const {
    return kOffsets == Offsets::kZeroPoint
               ? load<uint8_t>(record_ + kBlockOffsetsAt, block_of(column))
               : kZero;
  }

  STRAIT_DEVICE float scale(unsigned column) const {
    return block_scale(column) * group_scale(column);
  }
  STRAIT_DEVICE float pair_scale(unsigned column) const {
    return block_scale(column) * kPairUnit * group_scale(column);
  }
  // Only the product of a block's and a group's factor is as the format has it: a power of two
  // moves between them wherever that saves instructions.
  STRAIT_DEVICE float block_scale(unsigned column) const {
    return wide(0, column) * (kGroupScales == GroupScales::kE4M3 ? kFp8OfAHalf
                              : kNibbles                         ? 0x1p24F
                                                                 : 1);
  }
  STRAIT_DEVICE float group_scale(unsigned column) const {
    if constexpr (kGroup == 0) {
      return 1;
    } else if constexpr (kGroupScales == GroupScales::kE4M3) {
      return own_half(fp8_to_halves(two_group_bytes(column)).x, column);
    } else if constexpr (kNibbles) {
      return nibble(column, 0x0F);
    } else {
      return group_byte(kGroupScalesAt, column);
    }
  }

  STRAIT_DEVICE float offset(unsigned column) const {
    return kHasOffsets ? block_offset(column) * group_offset(column) : 0;
  }
  // The weight that a code of 0 stands for.
  STRAIT_DEVICE float offset_of_codes(unsigned column, float scale) const {
    static_assert(!kHasZero || !kHasOffsets);
    return kHasZero ? -zero(column) * scale : offset(column);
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
  static constexpr int kMiddle = kHasOffsets ? 1 << (kBits - 1) : kZero;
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

  template <class T>
  STRAIT_DEVICE T load(const std::byte* array, unsigned index = 0) const {
    const T* place = reinterpret_cast<const T*>(array) + index;
    return *reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(place) + further_);
  }

  template <int kFirst = 0>
  STRAIT_DEVICE void load_runs(const std::byte* brick, unsigned lane) {
    constexpr int kWords = order().run_of(kFirst);
    struct alignas(4 * kWords) Run {
      uint32_t at[kWords];
    };
    const Run run = load<Run>(brick + 4 * order().word_at(lane, kFirst));
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[kFirst + i] = run.at[i];
    if constexpr (kFirst + kWords < kBits) load_runs<kFirst + kWords>(brick, lane);
  }

  STRAIT_DEVICE static int block_of(unsigned column) {
    return kBlock == Bricks::kColumns ? 0 : column / kBlock;
  }

  STRAIT_DEVICE int8_t group_byte(int field_at, unsigned column) const {
    return load<int8_t>(record_ + field_at, column / kGroup);
  }

  // Two groups of 16 columns share a load, and what makes a pair of f16 of it.
  STRAIT_DEVICE uint32_t two_group_bytes(unsigned column) const {
    return load<uint16_t>(record_ + kGroupScalesAt, column / 32);
  }
  STRAIT_DEVICE static float own_half(uint32_t halves, unsigned column) {
    const auto& pair = reinterpret_cast<const __half2&>(halves);
    return column / 16 % 2 == 0 ? __low2float(pair) : __high2float(pair);
  }

  // As a subnormal f16, which is the masked byte times 2^-24.
  STRAIT_DEVICE float nibble(unsigned column, uint32_t mask) const {
    return own_half(permute(two_group_bytes(column), 0, 0x4140) & twice(mask), column);
  }

  STRAIT_DEVICE float wide(int field_at, unsigned column) const {
    using Wide =
        std::conditional_t<kWide == DType::kF32, float,
                           std::conditional_t<kWide == DType::kF16, __half, __nv_bfloat16>>;
    if constexpr (kBlockOffsetsAt == 2 && kHasOffsets) {
      // The scale and the offset share a load.
      const auto both = load<__half2>(record_);
      static_assert(kWide == DType::kF16);
      return field_at == 0 ? __low2float(both) : __high2float(both);
    } else {
      return load<Wide>(record_ + field_at, block_of(column));
    }
  }

  const std::byte* record_;
  int further_;
  uint32_t words_[kBits];
};

}  // namespace strait::cuda
