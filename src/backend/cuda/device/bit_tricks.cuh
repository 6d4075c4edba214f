#pragma once

#include "backend/cuda/device/basics.cuh"

// Single instructions that turn narrow codes into pairs of 16-bit floats.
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

STRAIT_DEVICE float two_to(int exponent) { return __int_as_float((127 + exponent) << 23); }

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

// One half of a pair in both, which costs fma_pairs() no instruction.
STRAIT_DEVICE uint32_t both_low(uint32_t pair) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
  return pair;
}
STRAIT_DEVICE uint32_t both_high(uint32_t pair) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
  return pair;
}

// Two FP8 bytes of a word as bf16. `selectors` picks each byte and, above it, its sign.
STRAIT_DEVICE uint32_t widen_fp8(uint32_t word, uint32_t selectors) {
  constexpr uint32_t kExponentGap = twice_two_to(120);
  return fma_pairs(permute(word, 0, selectors) << 4 & twice(0x87F0), kExponentGap);
}
inline constexpr uint32_t kLowBytes = 0x9180;
inline constexpr uint32_t kHighBytes = 0xB3A2;

// Four FP8 bytes as two pairs of f16, each of which stands for kFp8OfAHalf times as much.
#if __CUDA_ARCH__ >= 890
inline constexpr float kFp8OfAHalf = 1;
STRAIT_DEVICE uint2 fp8_to_halves(uint32_t word) {
  uint2 pairs;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; "
      "cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(word));
  return pairs;
}
#else
inline constexpr float kFp8OfAHalf = 256;
STRAIT_DEVICE uint2 fp8_to_halves(uint32_t word) {
  return {permute(word, 0, kLowBytes) << 7 & twice(0xBF80),
          permute(word, 0, kHighBytes) << 7 & twice(0xBF80)};
}
#endif

}  // namespace strait::cuda
