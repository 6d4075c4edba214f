#pragma once

#include "backend/cuda/device/basics.cuh"

// Single instructions that turn narrow codes into pairs of bf16.
namespace strait::cuda {

// Unlike __byte_perm, a selector's high bit spreads the chosen byte's sign.
STRAIT_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// An instruction takes one constant. ptxas would load a second anew for each use, unless it cannot
// tell that it is one. Blocks are one thread deep.
STRAIT_DEVICE uint32_t in_register(uint32_t constant) { return constant + threadIdx.z; }

STRAIT_PORTABLE constexpr uint32_t twice(uint32_t half) { return half << 16 | half; }

// Two bf16 that are 2^exponent.
STRAIT_PORTABLE constexpr uint32_t twice_two_to(int exponent) {
  return twice((127 + exponent) << 7);
}

// a * b + c on pairs of bf16.
STRAIT_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c = twice(0x8000)) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Two FP8 bytes of a word as bf16. `selectors` picks each byte and, above it, its sign.
STRAIT_DEVICE uint32_t widen_fp8(uint32_t word, uint32_t selectors) {
  constexpr uint32_t kExponentGap = twice_two_to(120);
  return fma_pairs(permute(word, 0, selectors) << 4 & twice(0x87F0), kExponentGap);
}
inline constexpr uint32_t kLowBytes = 0x9180;
inline constexpr uint32_t kHighBytes = 0xB3A2;

}  // namespace strait::cuda
