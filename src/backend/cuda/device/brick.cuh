#pragma once

#include "backend/cuda/device/basics.cuh"
#include "plan/cuda_packing.h"

// The order of the codes in a brick, and how a lane turns its share into exact bf16 numbers.
//
// Lane 4 r + t has 16 pairs of row r: pair p is columns 8 p + 2 t and the next. Codes of 3, 5 or 6
// bits are split into a plane of 2 or 4 low bits and a plane of the rest. A plane of b bits is b
// words for each lane, and a word has the first elements of its pairs in its low half and the
// second elements in its high half, so that one shift and one mask give both. Two kinds of code
// differ:
//  - kIq4 has its elements in order, four to a half, for byte permutes to look up;
//  - kE4M3 has columns 16 w + 4 t to 16 w + 4 t + 3 in word w, as FP8 tensor cores take them.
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
  if (codes == Codes::kE4M3) return 16 * word + 4 * (lane % 4) + field;
  const int pairs = 16 / bits;
  const int pair = word * pairs + (codes == Codes::kIq4 ? field / 2 : field % pairs);
  return 8 * pair + 2 * (lane % 4) + (codes == Codes::kIq4 ? field % 2 : field / pairs);
}

// Unlike __byte_perm, a selector's high bit spreads the chosen byte's sign.
STRAIT_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// (bits & mask) | others, in one instruction.
STRAIT_DEVICE uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t others) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

STRAIT_PORTABLE constexpr uint32_t twice(uint32_t half) { return half << 16 | half; }

// a * b + c on pairs of bf16.
STRAIT_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c = twice(0x8000)) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

STRAIT_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return fma_pairs(b, twice(0xBF80), a);
}

// Two FP8 bytes of a word as bf16. `selectors` picks each byte and, above it, its sign.
STRAIT_DEVICE uint32_t widen_fp8(uint32_t word, uint32_t selectors) {
  constexpr uint32_t kExponentGap = twice((127 + 120) << 7);
  return fma_pairs(permute(word, 0, selectors) << 4 & twice(0x87F0), kExponentGap);
}
inline constexpr uint32_t kLowBytes = 0x9180;
inline constexpr uint32_t kHighBytes = 0xB3A2;

template <int kWords>
STRAIT_DEVICE void load_plane(uint32_t (&words)[kWords], const std::byte* plane, int lane) {
  struct alignas(4 * (kWords < 4 ? kWords : 4)) Run {
    uint32_t at[kWords < 4 ? kWords : 4];
  };
#pragma unroll
  for (int first = 0; first < kWords; first += 4) {
    const Run run = *reinterpret_cast<const Run*>(plane + 4 * word_in_plane(lane, first, kWords));
#pragma unroll
    for (int i = 0; i < sizeof(Run) / 4; ++i) words[first + i] = run.at[i];
  }
}

// A lane's share of a brick. Weight (p, e) is pair(p)[e] * scale(8 p) + offset(8 p). Every index
// must be known at compile time.
template <Format kFormat>
class BrickShare {
 public:
  static constexpr Bricks kBricks{layout_of(kFormat)};
  static constexpr Codes kCodes = kBricks.layout.codes;
  static constexpr Offsets kOffsets = kBricks.layout.offsets;
  static constexpr GroupScales kGroupScales = kBricks.layout.group_scales;
  static constexpr int kBytes = kBricks.bytes();
  static constexpr int kBlock = kBricks.layout.block;
  static constexpr int kGroup = kBricks.layout.group;

  // A code times an E4M3 scale is exact in bf16, so pair() includes that. So does it a zero point.
  static constexpr bool kFoldsGroups = kGroupScales == GroupScales::kE4M3;
  static constexpr bool kHasOffsets = kOffsets == Offsets::kBlock || kOffsets == Offsets::kTwoLevel;
  static constexpr int kScaleColumns = kGroup > 0 && !kFoldsGroups ? kGroup : kBlock;

  STRAIT_DEVICE explicit BrickShare(const std::byte* brick) {
    if constexpr (kCodes == Codes::kE4M3) {
      // A lane's pairs lie with two of the lanes of its quad.
      load_plane(low_, brick, 4 * quad() + quad_lane() / 2);
      load_plane(high_, brick, 4 * quad() + quad_lane() / 2 + 2);
    } else {
      load_plane(low_, brick, lane_id());
      if constexpr (kHighBits > 0)
        load_plane(high_, brick + Bricks::kColumns * kLowBits, lane_id());
    }
    const auto* record =
        reinterpret_cast<const uint32_t*>(brick + kCodeBytes) + quad() * kRecordWords;
#pragma unroll
    for (int i = 0; i < kRecordWords; ++i) record_[i] = record[i];
  }

  STRAIT_DEVICE uint32_t pair(int p) const {
    // 128 + n has the integer n < 128 as its mantissa.
    constexpr uint32_t k128 = twice(0x4300);
    if constexpr (kCodes == Codes::kE4M3) {
      return widen_fp8((p % 2 == 0 ? low_ : high_)[p / 2],
                       quad_lane() % 2 == 0 ? kLowBytes : kHighBytes);
    } else if constexpr (kCodes == Codes::kIq4) {
      // The table's halves are its negative and its positive entries; the wrong half gives zeros.
      const uint32_t codes = low_[p / 4] >> (p / 2 % 2 * 16);
      const uint32_t negative = permute(kIq4Sizes<0>, kIq4Sizes<4>, codes);
      const uint32_t positive = permute(kIq4Sizes<8>, kIq4Sizes<12>, codes ^ 0x8888);
      const uint32_t selectors = p % 2 == 0 ? 0x5150 : 0x5352;
      return subtract_pairs(permute(positive, k128, selectors), permute(negative, k128, selectors));
    } else if constexpr (kCodes == Codes::kE2M1) {
      // Moves the sign and the other three bits to their places, which gives the value / 2^126.
      const uint32_t tiny = ((shifted<kLowBits>(low_, p) & twice(15)) * 0x1040) & twice(0x81C0);
      return fma_pairs(tiny, kFoldsGroups ? folded_scale(p / 2) : twice((127 + 126) << 7));
    } else if constexpr (kLowBits == 8) {
      const uint32_t codes = shifted<8>(low_, p);
      return subtract_pairs(mask_into(codes, twice(127), k128),
                            mask_into(~codes, twice(128), k128));
    } else {
      uint32_t biased = mask_into(shifted<kLowBits>(low_, p), twice((1 << kLowBits) - 1), k128);
      if constexpr (kHighBits > 0) {
        biased = mask_into(shifted<kHighBits>(high_, p, kLowBits),
                           twice(((1 << kHighBits) - 1) << kLowBits), biased);
      }
      if constexpr (kOffsets != Offsets::kZeroPoint)
        return subtract_pairs(biased, k128 + twice(kZero));
      const int at = kBlockOffsetsAt + 8 * p / kBlock;
      return subtract_pairs(biased, permute(record_[at / 4], k128, 0x5050 + 0x0101 * (at % 4)));
    }
  }

  STRAIT_DEVICE float scale(int column) const {
    const float of_block = wide(0, column / kBlock);
    if constexpr (kFoldsGroups) return of_block * 256;
    if constexpr (kGroupScales == GroupScales::kInt8) {
      return times_small<8>(of_block, 8 * (kGroupScalesAt + column / kGroup), 128);
    }
    if constexpr (kGroupScales == GroupScales::kNibbles) {
      return times_small<4>(of_block, 8 * (kGroupScalesAt + column / kGroup), 0);
    }
    return of_block;
  }

  STRAIT_DEVICE float offset(int column) const {
    if constexpr (!kHasOffsets) return 0;
    const float of_block = wide(kBlockOffsetsAt, column / kBlock);
    if constexpr (kOffsets != Offsets::kTwoLevel) {
      return of_block;
    } else if constexpr (kGroupScales == GroupScales::kNibbles) {
      return times_small<4>(of_block, 8 * (kGroupScalesAt + column / kGroup) + 4, 0);
    } else {
      return times_small<8>(of_block, 8 * (kGroupOffsetsAt + column / kGroup), 0);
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
  static constexpr int kRecordWords = kBricks.record_bytes() / 4;
  static constexpr int kBlockOffsetsAt = kBricks.block_offsets_at();
  static constexpr int kGroupScalesAt = kBricks.group_scales_at();
  static constexpr int kGroupOffsetsAt = kBricks.group_offsets_at();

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

  STRAIT_DEVICE float wide(int field_at, int index) const {
    if constexpr (kWide == DType::kF32) return __uint_as_float(record_[field_at / 4 + index]);
    const int half = field_at / 2 + index;
    const uint32_t word = record_[half / 2];
    if constexpr (kWide == DType::kBF16) return half % 2 == 0 ? unpack(word).x : unpack(word).y;
    return __ushort_as_half(half % 2 == 0 ? word : word >> 16);
  }

  // factor * (the record's field at `bit` - zero), without the slow conversion from an integer.
  template <int kBits>
  STRAIT_DEVICE float times_small(float factor, int bit, int zero) const {
    // The field lands in the mantissa of a power of two whose last place there is worth 1.
    const int place = 8 + bit % 8;
    const uint32_t power = (127 + 23 - place) << 23;
    const uint32_t word = record_[bit / 32];
    const uint32_t sum =
        kBits == 8 ? permute(word, power, 0x7604 + (bit / 8 % 4 << 4))
                   : mask_into(__funnelshift_r(word, word, bit % 32 - place), 15 << place, power);
    return fmaf(__uint_as_float(sum), factor, -(__uint_as_float(power) + zero) * factor);
  }

  // The group's E4M3 scale times 2^118, twice. It is never negative.
  STRAIT_DEVICE uint32_t folded_scale(int group) const {
    const int at = kGroupScalesAt + group;
    const uint32_t scale = widen_fp8(record_[at / 4], 0x8080 + 0x1111 * (at % 4));
    return fma_pairs(scale, twice((127 + 118) << 7));
  }

  uint32_t low_[kLowBits];
  uint32_t high_[kCodes == Codes::kE4M3 ? 8 : kHighBits > 0 ? kHighBits : 1];
  uint32_t record_[kRecordWords];
};

}  // namespace strait::cuda
