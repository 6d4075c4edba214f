#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/cpu/coded_strip.h"

// The kernels for matrices whose codes stand for integers: every quantised format but FP8.
namespace strait::cpu {

// The byte that stands for zero among unsigned weights.
inline constexpr int kCentre = 128;

// What goes with the int8 codes of one step of input.
struct InputScales {
  float half_scales[2];  // equal, unless the block is half a step
  float sum;  // of the numbers that the codes stand for, which a weight's offset multiplies
  float half_sums[2];
  int32_t start;  // of a dot product with bytes that are kCentre too high
  int32_t half_starts[2];
};
static_assert(sizeof(InputScales) == kInputScaleFloats * sizeof(float));

struct Int8Row {
  int8_t* codes;
  InputScales* scales;
};

// Rows are multiplied so many at a time, unless there is only one. Code for a remainder would make
// GCC spill the weights.
inline constexpr int kHeldRows = 2;
static_assert(kBlockRows % kHeldRows == 0);

// sums[row][column] = the product of a row of input and a row of these strips.
struct IntegerProduct {
  Strips strips;
  std::span<const Int8Row> rows;  // one, or a multiple of kHeldRows
  float* sums;                    // rows are kSumStride apart

  int steps() const { return ceil_div(strips.matrix.depth, kStepTerms); }
};

struct IntegerKernels {
  void (*multiply)(const IntegerProduct& product);

  // Writes some steps of a strip as a strip of f32.
  void (*dequantise)(const std::byte* strip, int first_step, int steps, float* target);
};

// Rounds `count` BF16 numbers in blocks of an input_block(), and pads them with zeros to whole
// steps.
void round_to_int8(const void* x, int count, int block, Int8Row target);

// Work to time the processor by. Returns its count of multiplications and additions.
int64_t repeat_int8_dots(int repeats);

// In the instruction set that Highway has chosen.
const IntegerKernels& integer_kernels(Format format);

}  // namespace strait::cpu
