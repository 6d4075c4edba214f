// Dot products of quads of weights with int8 input, and the rounding of that input.

namespace strait::cpu::HWY_NAMESPACE {

inline constexpr hn::Repartition<uint8_t, Floats> kBytes;
inline constexpr hn::Repartition<int8_t, Floats> kSignedBytes;
inline constexpr hn::Repartition<int16_t, Floats> kShorts;
inline constexpr hn::Repartition<int32_t, Floats> kInts;
using Bytes = hn::Vec<decltype(kBytes)>;
using Ints = hn::Vec<decltype(kInts)>;

// VNNI sums four products of unsigned and signed bytes, and NEON four of signed bytes. Older x86
// processors sum only pairs, into 16 bits.
inline constexpr bool kHasVnni = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;
inline constexpr bool kSumsPairs = HWY_ARCH_X86 && !kHasVnni;

// How a byte's distance from the weight's zero is made up for.
enum class Zero {
  kOffset,   // by an offset that multiplies the input's sum
  kSigned,   // the bytes are signed, and there is none
  kCentred,  // it is kCentre, and the dot product starts from minus that much
};

// All that the multiplication of decoded weights depends on.
struct DotKind {
  int groups;  // of a step
  int quads;   // of a group: the terms that share a scale
  int run;     // how many quads' pairs can be added in 16 bits, if pairs are what is summed
  Zero zero;
  bool halves_input = false;  // the input has a scale for each group, and the weights do not

  constexpr bool is_signed() const { return zero == Zero::kSigned; }
};

// For weights from 0 to `largest`.
constexpr DotKind dot_kind(int group, int largest) {
  DotKind kind{kStepTerms / group, group / 4, group / 4,
               largest > 127 && !kHasVnni ? Zero::kSigned : Zero::kOffset};
  while (kSumsPairs && !kind.is_signed() && kind.run * 2 * largest * 127 > 32767) kind.run /= 2;
  return kind;
}

// Stops GCC from turning a chain of additions into a tree, which needs more registers than exist.
HWY_INLINE void pin([[maybe_unused]] Ints& vector) {
#if HWY_ARCH_X86
  asm("" : "+v"(vector.raw));
#endif
}

// Adds the products of a quad to `sum`, or starts it. It is in pairs of 16 bits where they last.
template <DotKind kKind, bool kSignsToWeights>
HWY_INLINE Ints add_quad(Bytes weights, Ints input, const Ints& sum, bool first) {
  const auto x = hn::BitCast(kSignedBytes, input);
  const auto w = hn::BitCast(kSignedBytes, weights);
  if constexpr (kHasVnni) {
    return hn::SumOfMulQuadAccumulate(kInts, weights, x, first ? hn::Zero(kInts) : sum);
  } else if constexpr (!kSumsPairs) {
    return hn::SumOfMulQuadAccumulate(kInts, w, x, first ? hn::Zero(kInts) : sum);
  } else if constexpr (kKind.is_signed()) {
    // One operand takes the other's signs, so that no pair saturates.
    const auto giver = kSignsToWeights ? x : w;
    const auto taker = kSignsToWeights ? w : x;
    const auto pairs = hn::SatWidenMulPairwiseAdd(kShorts, hn::BitCast(kBytes, hn::Abs(giver)),
                                                  hn::IfNegativeThenNegOrUndefIfZero(giver, taker));
    const Ints products = hn::WidenMulPairwiseAdd(kInts, pairs, hn::Set(kShorts, 1));
    return first ? products : hn::Add(sum, products);
  } else {
    const auto pairs = hn::SatWidenMulPairwiseAdd(kShorts, weights, x);
    return hn::BitCast(kInts, first ? pairs : hn::Add(hn::BitCast(kShorts, sum), pairs));
  }
}

// The dot products over one group of a step. `weights.quad(index, vector)` gives the weights, and
// `input.quad(index, row)` four codes in every lane. Weights may also have `pair_factors()`, which
// multiply the sums of pairs.
template <DotKind kKind, int kRows, int kVectors, class Weights, class Input>
HWY_INLINE void dot_group(const Weights& weights, const Input& input, int group,
                          Ints (&dots)[kRows][kVectors]) {
  // It takes fewer magnitudes that way, but a weight of -128 could not change its sign.
  constexpr bool kSignsToWeights = kRows < kVectors && requires { requires Weights::kNegatable; };
  Ints sums[kRows][kVectors];
  HWY_UNROLL(8)
  for (int i = 0; i < kKind.quads; ++i) {
    Bytes quads[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) quads[v] = weights.quad(group * kKind.quads + i, v);
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      const Ints x = input.quad(group * kKind.quads + i, row);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        Ints& sum = sums[row][v];
        constexpr bool kCentred = kKind.zero == Zero::kCentred;
        if (kCentred && i == 0) sum = input.template start<kKind>(group, row);
        sum = add_quad<kKind, kSignsToWeights>(quads[v], x, sum, !kCentred && i % kKind.run == 0);
        pin(sum);
      }
    }
    if ((i + 1) % kKind.run != 0) continue;
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        Ints sum = sums[row][v];
        if constexpr (kSumsPairs && !kKind.is_signed()) {
          auto factors = hn::Set(kShorts, 1);
          if constexpr (requires { weights.pair_factors(group, v); })
            factors = weights.pair_factors(group, v);
          sum = hn::WidenMulPairwiseAdd(kInts, hn::BitCast(kShorts, sum), factors);
        }
        dots[row][v] = i < kKind.run ? sum : hn::Add(dots[row][v], sum);
        pin(dots[row][v]);
      }
    }
  }
}

// One step of some rows of input.
struct InputStep {
  const Int8Row* rows;
  int64_t step;

  HWY_INLINE Ints quad(int index, int row) const {
    int32_t codes = 0;
    std::memcpy(&codes, rows[row].codes + step * kStepTerms + 4 * index, sizeof(codes));
    return hn::Set(kInts, codes);
  }
  HWY_INLINE Vector scale(int group, int row) const {
    return splat(rows[row].scales[step].half_scales[group]);
  }

  template <DotKind kKind>
  HWY_INLINE Vector sum(int group, int row) const {
    const InputScales& scales = rows[row].scales[step];
    return splat(kKind.groups == 1 ? scales.sum : scales.half_sums[group]);
  }

  template <DotKind kKind>
  HWY_INLINE Ints start(int group, int row) const {
    const InputScales& scales = rows[row].scales[step];
    return hn::Set(kInts, kKind.groups == 1 ? scales.start : scales.half_starts[group]);
  }
};

inline constexpr int kHalfTerms = kStepTerms / 2;

// Compared as integers, a NaN is the largest, and so reaches the result through the scale.
HWY_INLINE Ints magnitudes_of_half(const BF16* x, int left) {
  Ints tops = hn::BitCast(kInts, splat(1e-30F));
  HWY_UNROLL(4)
  for (int i = 0; i < kHalfTerms; i += kLanes) {
    tops = hn::Max(tops, hn::BitCast(kInts, hn::Abs(load(x + i, left - i))));
  }
  return tops;
}

// Returns the codes' sums, lane by lane.
HWY_INLINE Ints round_half(const BF16* x, int left, float factor, int8_t* target) {
  constexpr hn::Rebind<int8_t, Floats> kCodes;
  Ints sums = hn::Zero(kInts);
  HWY_UNROLL(4)
  for (int i = 0; i < kHalfTerms; i += kLanes) {
    const Ints codes = hn::NearestInt(hn::Mul(load(x + i, left - i), splat(factor)));
    hn::StoreU(hn::DemoteTo(kCodes, codes), kCodes, target + i);
    sums = hn::Add(sums, codes);
  }
  return sums;
}

// Each block becomes whole multiples of a 127th of its largest magnitude. In one loop a step would
// be too long a chain for the processor to overlap with the next.
inline void round_input(const void* source, int count, int block, Int8Row target) {
  const auto* x = static_cast<const BF16*>(source);
  const int steps = ceil_div(count, kStepTerms);
  for (int step = 0, at = 0; step < steps; ++step, at += kStepTerms) {
    const Ints first = magnitudes_of_half(x + at, count - at);
    const Ints second = magnitudes_of_half(x + at + kHalfTerms, count - at - kHalfTerms);
    float* tops = target.scales[step].half_scales;
    const auto top_of = [](Ints lanes)
                            HWY_ATTR { return std::bit_cast<float>(hn::ReduceMax(kInts, lanes)); };
    tops[0] = top_of(block == kStepTerms ? hn::Max(first, second) : first);
    tops[1] = block == kStepTerms ? tops[0] : top_of(second);
  }
  for (int step = 0, at = 0; step < steps; ++step) {
    InputScales& scales = target.scales[step];
    Ints sums = hn::Zero(kInts);  // the first half's in the upper 16 bits
    HWY_UNROLL(2)
    for (int half = 0; half < 2; ++half, at += kHalfTerms) {
      const float factor = 127 / scales.half_scales[half];
      sums = hn::Add(hn::ShiftLeft<16>(sums),
                     round_half(x + at, count - at, factor, target.codes + at));
    }
    scales.start = hn::ReduceSum(kInts, sums);
  }
  for (InputScales& scales : std::span(target.scales, steps)) {
    const int sums[2] = {((scales.start >> 15) + 1) >> 1, static_cast<int16_t>(scales.start)};
    HWY_UNROLL(2)
    for (int half = 0; half < 2; ++half) {
      scales.half_scales[half] /= 127;
      scales.half_sums[half] = scales.half_scales[half] * static_cast<float>(sums[half]);
      scales.half_starts[half] = -kCentre * sums[half];
    }
    scales.sum = scales.half_sums[0] + scales.half_sums[1];
    scales.start = scales.half_starts[0] + scales.half_starts[1];
  }
}

}  // namespace strait::cpu::HWY_NAMESPACE
