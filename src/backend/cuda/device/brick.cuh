#pragma once

#include "backend/cuda/device/bit_tricks.cuh"
#include "plan/cuda_packing.h"

// The order of the codes in a brick, and how a lane turns its share into exact bf16 numbers.
//
// Lane 4 r + t has 16 pairs of row r: pair p is columns 8 p + 2 t and the next. Codes of 3, 5 or 6
// bits are split into a plane of 2 or 4 low bits and a plane of the rest. A plane of b bits is b
// words for each lane, and a word has the first elements of its pairs in its low half and the
// second elements in its high half, so that one shift and one mask give both. Only kIq4 has its
// elements in order instead, four to a half, for byte permutes to look up.
namespace strait::cuda {

STRAIT_PORTABLE constexpr int low_plane_bits(int bits) { return bits >= 8 ? 8 : bits >= 4 ? 4 : 2; }

// Where word `word` of a lane's `words` lies in a plane. Lanes take turns in runs of up to 16
// bytes.
STRAIT_PORTABLE constexpr int word_in_plane(int lane, int word, int words) {
  const int run = words < 4 ? words : 4;
  return (word / run * kWarp + lane) * run + word % run;
}

// The column of the code that takes field `field`, counted from bit 0, of a lane's word.
STRAIT_PORTABLE constexpr int column_of_field(Codes codes, int bits, int lane, int word,
                                              int field) {
  const int pairs = 16 / bits;
  const int pair = word * pairs + (codes == Codes::kIq4 ? field / 2 : field % pairs);
  return 8 * pair + 2 * (lane % 4) + (codes == Codes::kIq4 ? field % 2 : field / pairs);
}

// A code's bits, placed in their word. Those of kE2M1 are spread so that one shift takes them to
// where a bf16 has them; the fourth of each half gets the bits that are left over.
STRAIT_DEVICE uint32_t place_field(Codes codes, int bits, int field, uint32_t code) {
  if (codes != Codes::kE2M1) return code << field * bits;
  const uint32_t half = field % 4 < 3 ? ((code & 8) << 12 | (code & 7) << 6) >> 3 * (field % 4)
                                      : (code & 12) << 11 | (code & 3) << 10;
  return half << field / 4 * 16;
}

template <int kWords>
STRAIT_DEVICE void load_plane(uint32_t (&words)[kWords], const std::byte* plane) {
  struct alignas(4 * (kWords < 4 ? kWords : 4)) Run {
    uint32_t at[kWords < 4 ? kWords : 4];
  };
#pragma unroll
  for (int first = 0; first < kWords; first += 4) {
    const Run run =
        *reinterpret_cast<const Run*>(plane + 4 * word_in_plane(lane_id(), first, kWords));
#pragma unroll
    for (int i = 0; i < sizeof(Run) / 4; ++i) words[first + i] = run.at[i];
  }
}

// A lane's share of a brick. Weight (p, e) is pair(p)[e] * scale(8 p) + offset(8 p), where p must
// be known at compile time.
template <Format kFormat>
class BrickShare {
 public:
  static constexpr Bricks kBricks{layout_of(kFormat)};
  static constexpr Codes kCodes = kBricks.layout.codes;
  static constexpr Offsets kOffsets = kBricks.layout.offsets;
  static constexpr int kBytes = kBricks.bytes();
  static constexpr int kBlock = kBricks.layout.block;
  static constexpr int kGroup = kBricks.layout.group;
  static constexpr int kScaleColumns = kGroup > 0 ? kGroup : kBlock;
  static constexpr bool kHasOffsets = kOffsets == Offsets::kBlock || kOffsets == Offsets::kTwoLevel;

  // Whether biased_pair() exists, which is a step short of pair().
  static constexpr bool kHasBias = kCodes == Codes::kInteger && kBricks.layout.bits < 8;

  STRAIT_DEVICE explicit BrickShare(const std::byte* brick)
      : record_(reinterpret_cast<const uint8_t*>(brick) + kCodeBytes + quad() * kRecordBytes) {
    load_plane(low_, brick);
    if constexpr (kHighBits > 0) load_plane(high_, brick + Bricks::kColumns * kLowBits);
  }

  // pair(p) + bias(8 p)
  STRAIT_DEVICE uint32_t biased_pair(int p) const {
    const uint32_t low = mask_into(shifted<kLowBits>(low_, p), twice((1 << kLowBits) - 1), k128);
    if constexpr (kHighBits > 0) {
      return mask_into(shifted<kHighBits>(high_, p, kLowBits),
                       twice(((1 << kHighBits) - 1) << kLowBits), low);
    } else {
      return low;
    }
  }

  STRAIT_DEVICE float bias(unsigned column) const { return 128 + zero(column); }

  STRAIT_DEVICE uint32_t pair(int p) const {
    if constexpr (kCodes == Codes::kIq4) {
      // The table's halves are its negative and its positive entries; the wrong half gives zeros.
      const uint32_t codes = low_[p / 4] >> (p / 2 % 2 * 16);
      const uint32_t negative = permute(in_register(kIq4Sizes<0>), kIq4Sizes<4>, codes);
      const uint32_t positive = permute(in_register(kIq4Sizes<8>), kIq4Sizes<12>, codes ^ 0x8888);
      const uint32_t selectors = p % 2 == 0 ? 0x5150 : 0x5352;
      return subtract_pairs(permute(positive, in_register(k128), selectors),
                            permute(negative, in_register(k128), selectors));
    } else if constexpr (kCodes == Codes::kE2M1) {
      // With the sign at bit 15 and the rest at bits 6 to 8, a bf16 is the value / 2^126.
      const uint32_t word = low_[p / 4];
      const uint32_t tiny =
          p % 4 < 3 ? (word << 3 * (p % 4)) & twice(0x81C0)
                    : mask_into(word << 1, twice(0x8000),
                                mask_into(word >> 5, twice(0x0100), word >> 4 & twice(0x00C0)));
      return fma_pairs(tiny, twice((127 + 126) << 7));
    } else if constexpr (kLowBits == 8) {
      const uint32_t codes = shifted<8>(low_, p);
      return subtract_pairs(mask_into(codes, twice(127), k128),
                            mask_into(~codes, twice(128), k128));
    } else {
      return subtract_pairs(biased_pair(p), k128 + zero(8 * p) * twice(1));
    }
  }

  STRAIT_DEVICE float scale(unsigned column) const {
    const float of_block = wide(0, column);
    if constexpr (kGroup == 0) {
      return of_block;
    } else {
      const int byte = static_cast<int8_t>(record_[kGroupScalesAt + column / kGroup]);
      if constexpr (kGroupScales == GroupScales::kE4M3) {
        return of_block * 256 * __half2float(__ushort_as_half(byte << 7 & 0xBF80));
      }
      return of_block * (kGroupScales == GroupScales::kNibbles ? byte & 15 : byte);
    }
  }

  STRAIT_DEVICE float offset(unsigned column) const {
    if constexpr (kOffsets == Offsets::kTwoLevel) {
      constexpr bool kNibbles = kGroupScales == GroupScales::kNibbles;
      const int byte = record_[(kNibbles ? kGroupScalesAt : kGroupOffsetsAt) + column / kGroup];
      return wide(kBlockOffsetsAt, column) * (kNibbles ? byte >> 4 : byte);
    } else {
      return kHasOffsets ? wide(kBlockOffsetsAt, column) : 0;
    }
  }

  // The pair's weights, rounded to bf16.
  STRAIT_DEVICE uint32_t weights(int p) const {
    const float2 values = unpack(pair(p));
    return pack(fmaf(values.x, scale(8 * p), offset(8 * p)),
                fmaf(values.y, scale(8 * p), offset(8 * p)));
  }

 private:
  static constexpr int kLowBits = low_plane_bits(kBricks.layout.bits);
  static constexpr int kHighBits = kBricks.layout.bits - kLowBits;
  static constexpr int kZero = kBricks.layout.zero;
  static constexpr DType kWide = kBricks.layout.block_dtype;
  static constexpr int kCodeBytes = kBricks.code_bytes();
  static constexpr int kRecordBytes = kBricks.record_bytes();
  static constexpr GroupScales kGroupScales = kBricks.layout.group_scales;
  static constexpr int kBlockOffsetsAt = kBricks.block_offsets_at();
  static constexpr int kGroupScalesAt = kBricks.group_scales_at();
  static constexpr int kGroupOffsetsAt = kBricks.group_offsets_at();

  // 128 + n has the integer n < 128 as its mantissa.
  static constexpr uint32_t k128 = twice(0x4300);

  template <int kFirst>
  static constexpr uint32_t kIq4Sizes = [] {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) bytes |= (kFirst < 8 ? -1 : 1) * kIq4Values[kFirst + i] << 8 * i;
    return bytes;
  }();

  // The pair's word, shifted so that its fields start at bit `to` of each half.
  template <int kBits, int kWords>
  STRAIT_DEVICE static uint32_t shifted(const uint32_t (&words)[kWords], int p, int to = 0) {
    const int from = p % (16 / kBits) * kBits;
    const uint32_t word = words[p / (16 / kBits)];
    return from >= to ? word >> (from - to) : word << (to - from);
  }

  STRAIT_DEVICE static int block_of(unsigned column) {
    return kBlock == Bricks::kColumns ? 0 : column / kBlock;
  }

  STRAIT_DEVICE int zero(unsigned column) const {
    return kOffsets == Offsets::kZeroPoint ? record_[kBlockOffsetsAt + block_of(column)] : kZero;
  }

  STRAIT_DEVICE float wide(int field_at, unsigned column) const {
    using Wide =
        std::conditional_t<kWide == DType::kF32, float,
                           std::conditional_t<kWide == DType::kF16, __half, __nv_bfloat16>>;
    return reinterpret_cast<const Wide*>(record_ + field_at)[block_of(column)];
  }

  const uint8_t* record_;
  uint32_t low_[kLowBits];
  uint32_t high_[kHighBits > 0 ? kHighBits : 1];
};

}  // namespace strait::cuda
