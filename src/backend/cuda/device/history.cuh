#pragma once

#include "backend/cuda/device/basics.cuh"

namespace strait::cuda {

// A sequence's rows of x, and before them those that its slot remembers in a ring. A long sequence
// overwrites what its first rows read, so one thread must do both for a piece.
struct History {
  Rows<Act> x;
  Rows<Act> slots;
  int ring;

  // How far back a row may look.
  STRAIT_DEVICE int span() const { return ring - kMaxShortRows; }

  // Zeros before the sequence's start.
  STRAIT_DEVICE uint4 at(const Sequence& sequence, int position, int column) const {
    if (position < 0) return {};
    if (position < sequence.position) return *stored(sequence.slot, position, column);
    return *reinterpret_cast<const uint4*>(x[sequence.first_row + position - sequence.position] +
                                           column);
  }

  STRAIT_DEVICE void remember(const StepTables& step, const Sequence& sequence, int column) const {
    const auto keep = [&](int slot, int first, int end) {
      for (int position = max(first, 0); position < end; ++position) {
        *stored(slot, position, column) = at(sequence, position, column);
      }
    };
    for (const Save& save : step.saves_of(sequence)) {
      keep(save.slot, sequence.position + save.after - span(), sequence.position + save.after);
    }
    const int end = sequence.position + sequence.rows;
    keep(sequence.slot, max(sequence.position, end - ring), end);
  }

 private:
  STRAIT_DEVICE uint4* stored(int slot, int position, int column) const {
    return reinterpret_cast<uint4*>(slots[slot] + position % ring * x.width + column);
  }
};

}  // namespace strait::cuda
