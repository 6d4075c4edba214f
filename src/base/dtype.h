#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace strait {

enum class DType : uint8_t { kBF16, kF16, kF32, kI32, kFP8, kI8 };

constexpr int size_of(DType dtype) {
  if (dtype == DType::kFP8 || dtype == DType::kI8) return 1;
  return dtype == DType::kBF16 || dtype == DType::kF16 ? 2 : 4;
}

// "bf16", "f16", "f32", "i32", "fp8" or "i8".
std::string_view name_of(DType dtype);

constexpr float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (value != value) return static_cast<uint16_t>((bits >> 16) | 0x40);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

// FP8 is E4M3 without infinities.
inline constexpr float kFp8Max = 448;

constexpr float fp8_to_float(uint8_t bits) {
  const int magnitude = bits & 0x7F;
  const float value = magnitude == 0x7F ? std::bit_cast<float>(0x7FC00000)
                      : magnitude < 8   ? static_cast<float>(magnitude) * 0x1p-9F
                                        : std::bit_cast<float>((magnitude + (120 << 3)) << 20);
  return bits < 0x80 ? value : -value;
}

// Rounds to nearest, ties to even, and saturates.
constexpr uint8_t float_to_fp8(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = bits >> 24 & 0x80;
  const uint32_t rest = bits & 0x7FFFFFFF;
  const auto magnitude = std::bit_cast<float>(rest);
  if (magnitude != magnitude) return sign | 0x7F;
  if (magnitude >= kFp8Max) return sign | 0x7E;
  // Adding 2^14 leaves the count of subnormal steps in the lowest bits.
  if (magnitude < 0x1p-6F) return sign | (std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 0xF);
  return sign | (((rest + 0x7FFFF + (rest >> 20 & 1)) >> 20) - (120 << 3));
}

// The nearest value that `dtype` can hold.
float round_to(DType dtype, float value);

// Plain conversions for loading and checking; kernels have their own. Neither needs alignment.
void to_floats(DType dtype, const std::byte* source, std::span<float> values);
void from_floats(DType dtype, std::span<const float> values, std::byte* target);

}  // namespace strait
