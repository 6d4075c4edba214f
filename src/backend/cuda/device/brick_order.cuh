#pragma once

#include "backend/cuda/device/basics.cuh"
#include "base/format.h"

namespace strait::cuda {

// Where a brick keeps each bit of its codes.
//
// Lane 4 r + t has 16 pairs of row r, in as many words as a code has bits. Pair p is columns
// 8 p + 2 t and the next, and belongs to step p / 2 of the MMA. A word has the first elements of
// its pairs in its low half and the second ones in its high half, so that one mask gives both. Only
// kIq4 has two whole pairs in each half instead, for byte permutes to look up.
//
// A bf16 whose high byte is zero equals its low byte times 2^-133, subnormal or not. So a code
// needs no shift while it lies anywhere in that byte: it only counts 2^lift() times as much.
struct BrickOrder {
  Codes codes;
  int bits;

  struct Place {
    int word;
    int bit;
  };

  STRAIT_PORTABLE constexpr Place place(int pair, int element, int bit) const {
    if (codes == Codes::kIq4)
      return {pair / 4, 16 * (pair / 2 % 2) + 8 * element + 4 * (pair % 2) + bit};
    // Neighbours in a word belong to neighbouring steps.
    const int index = pair % 2 * 8 + pair / 2;
    const int in_half = 16 / bits;
    const int field = index % in_half;
    if (codes == Codes::kE2M1) {
      // Three codes are a shift away from where they must go. The fourth gets the bits left over in
      // the other half; see BrickShare::tiny_pair().
      if (field < 3) return {index / in_half, 16 * element + target(0, bit) - 3 * field};
      return {index / in_half, 16 * (1 - element) + (bit < 2 ? 13 : 8) + bit};
    }
    if (index < bits * in_half) return {index / in_half, 16 * element + field * bits + bit};
    // The last codes are made of the bits that each half has to spare.
    const int spare = 16 % bits;
    const int count = (index - bits * in_half) * bits + bit;
    return {count / spare, 16 * element + 16 - spare + count % spare};
  }

  STRAIT_PORTABLE constexpr int lift(int step) const {
    if (codes != Codes::kInteger) return codes == Codes::kE2M1 ? 7 : 0;
    return step % (8 / bits) * bits;
  }

  // Where a code's bit goes in its bf16. The sign of kE2M1 becomes the sign.
  STRAIT_PORTABLE constexpr int target(int step, int bit) const {
    if (codes == Codes::kE2M1) return bit == 3 ? 15 : 6 + bit;
    return lift(step) + bit;
  }

  // A lane's words come in runs of 4, then 2, then 1, and within each run the lanes take turns.
  STRAIT_PORTABLE constexpr int run_of(int word) const {
    return word < bits / 4 * 4 ? 4 : word < bits / 2 * 2 ? 2 : 1;
  }
  STRAIT_PORTABLE constexpr int word_at(int lane, int word) const {
    const int run = run_of(word);
    return word / run * run * kWarp + lane * run + word % run;
  }
};

}  // namespace strait::cuda
