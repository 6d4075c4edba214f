// Reading a packed step, for any Layout with integer codes.

namespace strait::cpu::HWY_NAMESPACE {

// weight = scale * byte + offset, for a vector of rows.
struct Scaling {
  HWY_INLINE Scaling() : scale(zeros()), offset(zeros()) {}
  HWY_INLINE Scaling(Vector scale, Vector offset) : scale(scale), offset(offset) {}

  Vector scale;
  Vector offset;
};

template <class Byte>
HWY_INLINE Ints widen(const std::byte* source) {
  constexpr hn::Rebind<Byte, Floats> kNarrow;
  return hn::PromoteTo(kInts, hn::LoadU(kNarrow, reinterpret_cast<const Byte*>(source)));
}

HWY_INLINE Vector as_floats(Ints values) { return hn::ConvertTo(kFloats, values); }

template <Format kFormat>
class PackedStep {
 public:
  static constexpr Layout kLayout = layout_of(kFormat);
  static constexpr CodedStrip kPlaces{kLayout};
  static constexpr bool kE2M1 = kLayout.codes == Codes::kE2M1;
  static constexpr bool kWholeByte = kLayout.bits == 8 || kLayout.codes == Codes::kIq4;
  static constexpr bool kNegatable = kLayout.bits < 8;
  // E2M1 is doubled, which gives integers from -12 to 12.
  static constexpr DotKind kKind =
      dot_kind(kLayout.group == 16 ? 16 : input_block(kFormat), kWholeByte ? 255
                                                                : kE2M1 ? 16 + 12
                                                                        : (1 << kLayout.bits) - 1);
  // The byte that stands for zero.
  static constexpr int kZero = kKind.is_signed() ? 0
                               : kWholeByte      ? kCentre
                               : kE2M1           ? 16
                                                 : kLayout.zero;

  // With VNNI, a fixed zero can be lifted to kCentre, which spares each row an offset.
  static constexpr bool kCentred = kHasVnni && kZero != 0;
  static constexpr int kLift = kCentred ? kCentre - kZero : 0;
  static constexpr DotKind kLiftedKind{kKind.groups, kKind.quads, kKind.run,
                                       kCentred ? Zero::kCentred : kKind.zero,
                                       input_block(kFormat) < kStepTerms};
  static_assert(!kLiftedKind.halves_input || kLayout.group == 0);

  HWY_INLINE PackedStep(const std::byte* strip, int step)
      : strip_(strip),
        block_(strip + kPlaces.block_at(step)),
        step_(strip + kPlaces.step_at(step)) {}

  // Within a block.
  HWY_INLINE void advance() { step_ += kPlaces.step_bytes(); }

  HWY_INLINE Bytes quad(int index, int vector) const {
    const int line = first_bit(kLayout.bits, index) / 8;
    const int shift = first_bit(kLayout.bits, index) % 8;
    const int fitting = std::min(kLayout.bits, 8 - shift);
    auto bits = hn::ShiftRightSame(words(line, vector), shift);
    if (fitting < 8) bits = hn::And(bits, low_bits(fitting));
    if (fitting < kLayout.bits) {
      const auto rest = hn::And(words(line + 1, vector), low_bits(kLayout.bits - fitting));
      bits = hn::Or(bits, hn::ShiftLeftSame(rest, fitting));
    }
    const Bytes codes = hn::BitCast(kBytes, bits);
    if constexpr (kLayout.codes != Codes::kInteger) {
      return hn::TableLookupBytes(hn::LoadDup128(kBytes, kTable.data()), codes);
    }
    return kKind.is_signed() ? hn::Xor(codes, hn::Set(kBytes, 128)) : codes;
  }

  HWY_INLINE Bytes lifted_quad(int index, int vector) const {
    return hn::Add(quad(index, vector), hn::Set(kBytes, kLift));
  }

  HWY_INLINE Scaling of_block(int vector) const {
    static_assert(kLayout.row_scale == (kLayout.block == 0));
    constexpr float kFactor =
        (kE2M1 ? 0.5F : 1.0F) * (kLayout.group_scales == GroupScales::kE4M3 ? kFp8Shortfall : 1.0F);
    Vector scale = kLayout.row_scale
                       ? load(reinterpret_cast<const float*>(strip_) + vector * kLanes)
                       : block_field(block_, vector);
    if constexpr (kFactor != 1) scale = hn::Mul(scale, splat(kFactor));
    const std::byte* offsets = block_ + kPlaces.block_offsets();
    if constexpr (kLayout.offsets == Offsets::kZeroPoint) {
      return {scale,
              hn::NegMulAdd(scale, as_floats(widen<uint8_t>(offsets + vector * kLanes)), zeros())};
    }
    return {scale, kLayout.offsets == Offsets::kNone ? zeros() : block_field(offsets, vector)};
  }

  // What multiplies the block's scale and offset.
  HWY_INLINE Scaling of_group(int group, int vector) const {
    const std::byte* bytes = step_ + group * kStripWidth + vector * kLanes;
    if constexpr (kLayout.group_scales == GroupScales::kE4M3) {
      const auto halves =
          load_fp8_as_f16(hn::Rebind<int16_t, Floats>(), reinterpret_cast<const int8_t*>(bytes));
      return {hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<F16, Floats>(), halves)), zeros()};
    } else if constexpr (kLayout.group_scales == GroupScales::kNibbles) {
      const Ints both = widen<uint8_t>(bytes);
      return {as_floats(hn::And(both, hn::Set(kInts, 15))), as_floats(hn::ShiftRight<4>(both))};
    } else if constexpr (kLayout.has_group_offset_bytes()) {
      return {as_floats(widen<int8_t>(bytes)),
              as_floats(widen<uint8_t>(bytes + kPlaces.group_offsets()))};
    } else {
      return {as_floats(widen<int8_t>(bytes)), zeros()};
    }
  }

  // Of the lifted quads.
  HWY_INLINE Scaling scaling(int group, int vector) const {
    const Scaling block = of_block(vector);
    Scaling result = block;
    if constexpr (kLayout.group > 0) {
      const Scaling factors = of_group(group, vector);
      result = {hn::Mul(block.scale, factors.scale), hn::Mul(block.offset, factors.offset)};
    }
    if constexpr (kZero != 0) result.offset = hn::Mul(result.scale, splat(-kZero - kLift));
    return result;
  }

  // For 2-bit codes, which come from memory faster than quad() and of_group() can decode them. Its
  // dot products have the group's scale applied, and are four times too large.
  struct Quadrupled {
    const PackedStep& step;

    // The second group's codes are masked where they lie.
    HWY_INLINE Bytes quad(int index, int vector) const {
      const auto nibbles = hn::ShiftRightSame(step.words(index % 4 / 2, vector), index % 2 * 4);
      return hn::BitCast(kBytes, hn::And(nibbles, hn::Set(kWords, index < 4 ? 0x0303 : 0x0C0C)));
    }
    HWY_INLINE auto pair_factors(int group, int vector) const {
      const auto scales =
          hn::And(hn::BitCast(kShorts, in_both_words(group, vector)), hn::Set(kShorts, 15));
      return group == 0 ? hn::ShiftLeft<2>(scales) : scales;
    }
    HWY_INLINE Vector group_offset(int group, int vector) const {
      return as_floats(hn::ShiftRight<20>(in_both_words(group, vector)));
    }
    HWY_INLINE Ints in_both_words(int group, int vector) const {
      static_assert(kLayout.group_scales == GroupScales::kNibbles);
      const Ints rows = hn::Mul(hn::Iota(kInts, vector * kLanes), hn::Set(kInts, 0x10001));
      const auto* bytes = reinterpret_cast<const uint8_t*>(step.step_) + group * kStripWidth;
      return hn::TableLookupBytesOr0(
          hn::LoadDup128(kBytes, bytes),
          hn::Or(rows, hn::Set(kInts, static_cast<int32_t>(0x80008000))));
    }
  };

 private:
  static_assert(kZero == 0 || kLayout.offsets == Offsets::kNone);
  static_assert(!kKind.is_signed() || kLayout.offsets == Offsets::kNone);
  static constexpr hn::Repartition<uint16_t, Floats> kWords{};

  alignas(16) static constexpr std::array<uint8_t, 16> kTable = [] {
    constexpr std::array<int, 8> kDoubled = {0, 1, 2, 3, 4, 6, 8, 12};
    std::array<uint8_t, 16> table{};
    for (int code = 0; code < 16; ++code) {
      const int value = kE2M1 ? kDoubled[code % 8] * (code < 8 ? 1 : -1) : kIq4Values[code];
      table[code] = static_cast<uint8_t>(value + kZero);
    }
    return table;
  }();

  // x86 cannot shift bytes. The masks remove what a byte gets from its neighbour.
  HWY_INLINE auto words(int line, int vector) const {
    const std::byte* source = step_ + kPlaces.codes() + line * kQuadBytes + 4 * vector * kLanes;
    return hn::LoadU(kWords, reinterpret_cast<const uint16_t*>(source));
  }
  static HWY_INLINE auto low_bits(int count) {
    return hn::Set(kWords, 0x0101 * ((1 << count) - 1));
  }

  static HWY_INLINE Vector block_field(const std::byte* field, int vector) {
    constexpr DType kType = kLayout.block_dtype;
    using Stored = std::conditional_t<kType == DType::kF32, float,
                                      std::conditional_t<kType == DType::kF16, F16, BF16>>;
    return load(reinterpret_cast<const Stored*>(field) + vector * kLanes);
  }

  const std::byte* strip_;
  const std::byte* block_;
  const std::byte* step_;
};

// Writes a quad's four terms as f32.
HWY_INLINE void dequantise_quad(Bytes bytes, bool is_signed, Vector scale, Vector offset,
                                float* target) {
  const Ints sign = hn::Set(kInts, is_signed ? 128 : 0);
  Ints quad = hn::BitCast(kInts, bytes);
  for (int term = 0; term < 4; ++term, quad = hn::ShiftRight<8>(quad)) {
    const Ints value = hn::Sub(hn::Xor(hn::And(quad, hn::Set(kInts, 255)), sign), sign);
    store(hn::MulAdd(as_floats(value), scale, offset), target + term * kStripWidth);
  }
}

template <Format kFormat>
void dequantise_steps(const std::byte* strip, int first_step, int steps, float* target) {
  using Step = PackedStep<kFormat>;
  for (int index = 0; index < steps; ++index, target += kStepTerms * kStripWidth) {
    const Step step(strip, first_step + index);
    HWY_UNROLL(1)
    for (int v = 0; v < kStripVectors; ++v) {
      Scaling scaling;
      HWY_UNROLL(8)
      for (int i = 0; i < kStepQuads; ++i) {
        if (i % Step::kKind.quads == 0) scaling = step.scaling(i / Step::kKind.quads, v);
        dequantise_quad(step.lifted_quad(i, v), Step::kKind.is_signed(), scaling.scale,
                        scaling.offset, target + 4 * i * kStripWidth + v * kLanes);
      }
    }
  }
}

}  // namespace strait::cpu::HWY_NAMESPACE
