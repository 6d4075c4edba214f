// Vectors of f32 that load from and store to any dtype. `left` is the number of elements that
// remain in a row: lanes past it load as zero and are not stored, so no loop needs a tail.

namespace strait::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using BF16 = hwy::bfloat16_t;
using F16 = hwy::float16_t;
enum class Fp8 : uint8_t {};
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr Floats kFloats;
inline constexpr int kLanes = hn::MaxLanes(kFloats);
inline constexpr int kLineBytes = 64;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
inline constexpr DType kDType = std::is_same_v<T, BF16>  ? DType::kBF16
                                : std::is_same_v<T, F16> ? DType::kF16
                                : std::is_same_v<T, Fp8> ? DType::kFP8
                                                         : DType::kF32;

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector zeros() { return hn::Zero(kFloats); }
HWY_INLINE float sum_of_lanes(Vector values) { return hn::ReduceSum(kFloats, values); }

template <class T>
HWY_INLINE float to_float(T value) {
  return hwy::ConvertScalarTo<float>(value);
}

template <class T>
HWY_INLINE Vector load(const T* source) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(kFloats, source);
  } else {
    return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<T, Floats>(), source));
  }
}

template <class T>
HWY_INLINE void store(Vector values, T* target) {
  if constexpr (std::is_same_v<T, float>) {
    hn::StoreU(values, kFloats, target);
  } else {
    constexpr hn::Rebind<T, Floats> kNarrow;
    hn::StoreU(hn::DemoteTo(kNarrow, values), kNarrow, target);
  }
}

// An FP8 number becomes an F16, subnormals included, when its sign is put in bit 15 and the rest in
// bits 13 to 7. That F16 is smaller by this factor.
inline constexpr float kFp8Shortfall = 256;

// Takes words that have those bits in place, and clears the others.
template <class Words>
HWY_INLINE hn::Vec<Words> fp8_as_f16(Words tag, hn::Vec<Words> words) {
  return hn::And(words, hn::Set(tag, static_cast<int16_t>(0xBF80)));
}

template <class Words>
HWY_INLINE hn::Vec<Words> load_fp8_as_f16(Words tag, const int8_t* codes) {
  const auto extended = hn::PromoteTo(tag, hn::LoadU(hn::Rebind<int8_t, Words>(), codes));
  return fp8_as_f16(tag, hn::ShiftLeft<7>(extended));
}

template <class T>
[[gnu::cold]] HWY_NOINLINE Vector load_tail(const T* source, int64_t left) {
  T lanes[kLanes] = {};
  if (left > 0) std::memcpy(lanes, source, left * sizeof(T));
  return load(lanes);
}

template <class T>
[[gnu::cold]] HWY_NOINLINE void store_tail(Vector values, T* target, int64_t left) {
  T lanes[kLanes];
  store(values, lanes);
  if (left > 0) std::memcpy(target, lanes, left * sizeof(T));
}

template <class T>
HWY_INLINE Vector load(const T* source, int64_t left) {
  return left >= kLanes ? load(source) : load_tail(source, left);
}

template <class T>
HWY_INLINE void store(Vector values, T* target, int64_t left) {
  left >= kLanes ? store(values, target) : store_tail(values, target, left);
}

HWY_INLINE Vector load(SmallWeight weight, int64_t index, int64_t left) {
  if (weight.dtype == DType::kBF16) {
    return load(reinterpret_cast<const BF16*>(weight.data) + index, left);
  }
  if (weight.dtype == DType::kF16) {
    return load(reinterpret_cast<const F16*>(weight.data) + index, left);
  }
  return load(reinterpret_cast<const float*>(weight.data) + index, left);
}

inline float element(SmallWeight weight, int64_t index) {
  float value = 0;
  to_floats(weight.dtype, weight.data + index * size_of(weight.dtype), {&value, 1});
  return value;
}

template <class From, class To>
HWY_NOINLINE void convert(const From* source, int64_t count, To* target) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(target, source, count * sizeof(To));
  } else {
    int64_t i = 0;
    HWY_UNROLL(2)
    for (; i + kLanes <= count; i += kLanes) store(load(source + i), target + i);
    if (i < count) store_tail(load_tail(source + i, count - i), target + i, count - i);
  }
}

template <class T>
HWY_INLINE void prefetch(const T* values, int count) {
  for (int i = 0; i < count; i += kLineBytes / sizeof(T)) hwy::Prefetch(values + i);
}

// What storing as T and loading again would give.
template <class T>
HWY_INLINE Vector rounded(Vector values) {
  if constexpr (std::is_same_v<T, float>) {
    return values;
  } else {
    return hn::PromoteTo(kFloats, hn::DemoteTo(hn::Rebind<T, Floats>(), values));
  }
}

// Lanes past `left` become minus infinity, which no maximum picks and whose exponential is zero.
HWY_INLINE Vector mask_past(Vector values, int64_t left) {
  if (left >= kLanes) return values;
  return hn::IfThenElse(hn::FirstN(kFloats, std::max<int64_t>(left, 0)), values, splat(-kInfinity));
}

// For a model whose activations are T. The fast one is within 7e-6, which is 500 times finer than
// bf16, and stops at exp(-88).
template <class T>
HWY_INLINE Vector exponential(Vector x) {
  return std::is_same_v<T, BF16> ? hn::FastExp</*kHandleSubnormals=*/false>(kFloats, x)
                                 : hn::Exp(kFloats, x);
}

template <class T>
HWY_INLINE Vector sigmoid(Vector x) {
  constexpr float kLargestExponent = 88;
  const Vector power = hn::Min(hn::Neg(x), splat(kLargestExponent));
  return hn::Div(splat(1), hn::Add(splat(1), exponential<T>(power)));
}

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

template <class T>
HWY_INLINE Vector silu(Vector x) {
  return hn::Mul(x, sigmoid<T>(x));
}

template <class T>
HWY_NOINLINE float sum_of_squares(const T* values, int64_t count) {
  Vector sums = zeros();
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector x = load(values + i, count - i);
    sums = hn::MulAdd(x, x, sums);
  }
  return sum_of_lanes(sums);
}

// Of exp((value - top) * factor), over the values that reach `floor`.
template <class Activation = float, class T>
HWY_NOINLINE float sum_of_exponentials(const T* values, int64_t count, float top, float factor = 1,
                                       float floor = -kInfinity) {
  // Lanes are emptied now and then, lest a vocabulary's small terms vanish beside a large sum.
  constexpr int64_t kBatch = 1024;
  double total = 0;
  for (int64_t first = 0; first < count; first += kBatch) {
    Vector sums = zeros();
    for (int64_t i = first; i < std::min(count, first + kBatch); i += kLanes) {
      const Vector x = mask_past(load(values + i, count - i), count - i);
      const Vector power = hn::Mul(hn::Sub(x, splat(top)), splat(factor));
      // The exponential loses a NaN, and the sum is how the engine learns of one among the logits.
      const Vector term = hn::IfThenElse(hn::IsNaN(power), power, exponential<Activation>(power));
      sums = hn::Add(sums, hn::IfThenZeroElse(hn::Lt(x, splat(floor)), term));
    }
    total += sum_of_lanes(sums);
  }
  return static_cast<float>(total);
}

HWY_INLINE float maximum(const float* values, int64_t count) {
  Vector tops = splat(-kInfinity);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) tops = hn::Max(tops, load(values + i));
  if (i < count) tops = hn::Max(tops, mask_past(load_tail(values + i, count - i), count - i));
  return hn::ReduceMax(kFloats, tops);
}

HWY_NOINLINE inline void scale(float* values, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(hn::Mul(load(values + i, count - i), splat(factor)), values + i, count - i);
  }
}

}  // namespace strait::cpu::HWY_NAMESPACE
