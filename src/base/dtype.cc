#include "base/dtype.h"

#include <array>
#include <bit>
#include <cstring>

namespace strait {
namespace {

template <class Stored, class Convert>
void load_each(const std::byte* source, std::span<float> values, Convert convert) {
  for (size_t i = 0; i < values.size(); ++i) {
    Stored stored;
    std::memcpy(&stored, source + i * sizeof(Stored), sizeof(Stored));
    values[i] = convert(stored);
  }
}

template <class Convert>
void store_each(std::span<const float> values, std::byte* target, Convert convert) {
  for (size_t i = 0; i < values.size(); ++i) {
    const auto stored = convert(values[i]);
    std::memcpy(target + i * sizeof(stored), &stored, sizeof(stored));
  }
}

// Without F16C a cast calls a slow routine, and a quantised file has millions of F16 scales.
float f16_to_float(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  const uint32_t rebias = magnitude < 0x7C00 ? 127 - 15 : 255 - 31;
  const float value = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F
                                        : std::bit_cast<float>((magnitude << 13) + (rebias << 23));
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) | (bits & 0x8000U) << 16);
}

template <class To>
constexpr auto kCast = [](auto value) { return static_cast<To>(value); };

}  // namespace

std::string_view name_of(DType dtype) {
  static constexpr std::array<std::string_view, 6> kNames = {"bf16", "f16", "f32",
                                                             "i32",  "fp8", "i8"};
  return kNames.at(static_cast<size_t>(dtype));
}

float round_to(DType dtype, float value) {
  std::array<std::byte, sizeof(float)> stored{};
  from_floats(dtype, {&value, 1}, stored.data());
  to_floats(dtype, stored.data(), {&value, 1});
  return value;
}

void to_floats(DType dtype, const std::byte* source, std::span<float> values) {
  switch (dtype) {
    case DType::kBF16:
      return load_each<uint16_t>(source, values, bf16_to_float);
    case DType::kF16:
      return load_each<uint16_t>(source, values, f16_to_float);
    case DType::kF32:
      return load_each<float>(source, values, kCast<float>);
    case DType::kI32:
      return load_each<int32_t>(source, values, kCast<float>);
    case DType::kFP8:
      return load_each<uint8_t>(source, values, fp8_to_float);
    case DType::kI8:
      return load_each<int8_t>(source, values, kCast<float>);
  }
}

void from_floats(DType dtype, std::span<const float> values, std::byte* target) {
  switch (dtype) {
    case DType::kBF16:
      return store_each(values, target, float_to_bf16);
    case DType::kF16:
      return store_each(values, target, kCast<_Float16>);
    case DType::kF32:
      return store_each(values, target, kCast<float>);
    case DType::kI32:
      return store_each(values, target, kCast<int32_t>);
    case DType::kFP8:
      return store_each(values, target, float_to_fp8);
    case DType::kI8:
      return store_each(values, target, kCast<int8_t>);
  }
}

}  // namespace strait
