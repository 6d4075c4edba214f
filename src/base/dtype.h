#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace strait {

enum class DType : uint8_t { kBF16, kF16, kF32, kI32 };

constexpr int size_of(DType dtype) { return dtype == DType::kBF16 || dtype == DType::kF16 ? 2 : 4; }

// "bf16", "f16", "f32" or "i32".
std::string_view name_of(DType dtype);

constexpr float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (value != value) return static_cast<uint16_t>((bits >> 16) | 0x40);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

// The nearest value that `dtype` can hold.
float round_to(DType dtype, float value);

// Plain conversions for loading and checking; kernels have their own. Neither needs alignment.
void to_floats(DType dtype, const std::byte* source, std::span<float> values);
void from_floats(DType dtype, std::span<const float> values, std::byte* target);

}  // namespace strait
