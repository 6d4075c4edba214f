#pragma once

#include <cstdint>

#include "base/portable.h"

namespace strait {

// The SplitMix64 finaliser over a seed and a counter. Being stateless, it gives every thread and
// every device the same bits for the same element.
STRAIT_PORTABLE constexpr uint64_t random_bits(uint64_t seed, uint64_t counter) {
  uint64_t bits = seed + (counter + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// Uniform in (0, 1); never exactly 0 or 1.
STRAIT_PORTABLE constexpr float random_unit(uint64_t seed, uint64_t counter) {
  return (static_cast<float>(static_cast<int32_t>(random_bits(seed, counter) >> 41)) + 0.5F) *
         0x1p-23F;
}

}  // namespace strait
