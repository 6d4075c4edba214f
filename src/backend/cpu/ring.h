#pragma once

#include <algorithm>

#include "backend/cpu/context.h"

namespace strait::cpu {

// One sequence's rows of an op's input: this step's, and before them those in its slot's ring.
// See op::Convolve.
template <class T>
class Ring {
 public:
  // The op looks back at most `reach` positions.
  template <class RingOp>
  Ring(const Context& context, const RingOp& op, const Sequence& sequence, int reach)
      : sequence_(sequence),
        saves_(context.step.saves_of(sequence)),
        x_(context.table<T>(op.x)),
        history_(context.table<T>(op.history)),
        length_(op.ring),
        reach_(reach) {}

  const T* operator[](int position) const {
    if (position < sequence_.position) return kept(sequence_.slot, position);
    return x_[sequence_.first_row + position - sequence_.position];
  }

  // Leaves what later steps will look back at in the slots of the saves, and in the sequence's own.
  // It comes last: a long sequence overwrites the rows that it has read.
  void remember(int channel, int channels) const {
    const auto keep = [&](int slot, int first, int end) {
      for (int position = std::max(first, 0); position < end; ++position) {
        std::copy_n((*this)[position] + channel, channels, kept(slot, position) + channel);
      }
    };
    for (const Save& save : saves_) {
      const int saved_end = sequence_.position + save.after;
      keep(save.slot, saved_end - reach_, saved_end);
    }
    const int end = sequence_.position + sequence_.rows;
    keep(sequence_.slot, std::max(sequence_.position, end - length_), end);
  }

 private:
  T* kept(int slot, int position) const { return history_[slot] + position % length_ * x_.width; }

  const Sequence& sequence_;
  std::span<const Save> saves_;
  Table<T> x_;
  Table<T> history_;
  int length_;
  int reach_;
};

// Calls body(row, position, ring) for each row of the op's result, and then updates the rings.
template <class T, class RingOp, class Body>
void for_rows_with_ring(const Context& context, const RingOp& op, int reach, const Body& body) {
  context.for_rows(op.out, [&](int row) {
    const Sequence& sequence = context.sequence_of_row(row);
    body(row, position_of_row(sequence, row), Ring<T>(context, op, sequence, reach));
  });
  const auto channels = static_cast<int>(context.table<T>(op.x).width);
  context.pool.run(context.shape.sequences(), [&](int index, int) {
    Ring<T>(context, op, context.sequences[index], reach).remember(0, channels);
  });
}

}  // namespace strait::cpu
