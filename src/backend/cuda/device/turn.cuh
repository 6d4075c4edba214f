#pragma once

#include "backend/cuda/device/barrier.cuh"
#include "backend/cuda/ring.h"

namespace strait::cuda {

// How far a warp has come through its block's ring. Each stage has a barrier for when it is full
// and one for when it is empty.
class Turn {
 public:
  // Each warp opens those of a stage. Both counts are of threads.
  STRAIT_DEVICE static void open_barriers(int warp, int fillers, int emptiers) {
    if (warp >= Ring::kMostStages || lane_id() != 0) return;
    barriers()[warp][0].open(fillers);
    barriers()[warp][1].open(emptiers);
  }

  STRAIT_DEVICE explicit Turn(const Ring& ring)
      : stage_bytes_(ring.stage_bytes), end_(ring.bytes()), barriers_(shared_address(barriers())) {}

  STRAIT_DEVICE void pin() {
    stage_bytes_ = pinned(stage_bytes_);
    end_ = pinned(end_);
    barriers_ = pinned(barriers_);
  }

  STRAIT_DEVICE int lap() const { return lap_; }
  STRAIT_DEVICE int stage() const { return barriers_ % sizeof(Barriers) / (2 * sizeof(Barrier)); }
  STRAIT_DEVICE int offset() const { return offset_; }
  STRAIT_DEVICE Barrier& full() const { return pointer_to<Barrier>(barriers_)[0]; }
  STRAIT_DEVICE Barrier& empty() const { return pointer_to<Barrier>(barriers_)[1]; }
  STRAIT_DEVICE void await_full() const { full().await(lap_); }
  STRAIT_DEVICE void await_empty() const { empty().await(lap_ - 1); }
  // A release can overtake its warp's loads from the stage, and so can the copy engine's writes.
  STRAIT_DEVICE void await_empty_for_engine() const {
    await_empty();
    if (lap_ > 0) fence_for_engines();
  }
  // Every lane calls it. That is as quick as one for the warp, and racecheck can follow it.
  STRAIT_DEVICE void release() const { empty().arrive(); }
  STRAIT_DEVICE void advance() {
    const bool wraps = (offset_ += stage_bytes_) == end_;
    barriers_ = wraps ? barriers_ & ~Shared{sizeof(Barriers) - 1} : barriers_ + 2 * sizeof(Barrier);
    if (wraps) offset_ = 0, ++lap_;
  }

 private:
  using Barriers = Barrier[Ring::kMostStages][2];

  STRAIT_DEVICE static Barriers& barriers() {
    __shared__ alignas(sizeof(Barriers)) Barriers full_and_empty;
    return full_and_empty;
  }

  int stage_bytes_;
  int end_;
  Shared barriers_;
  int offset_ = 0;
  int lap_ = 0;
};

}  // namespace strait::cuda
