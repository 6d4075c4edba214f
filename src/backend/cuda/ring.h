#pragma once

#include "base/portable.h"

namespace strait::cuda {

// Stages in shared memory, which some warps of a block fill and others use in turn.
struct Ring {
  static constexpr int kMostStages = 8;
  // What the barriers, and any other arrays of the kernel, take before the aligned stages.
  static constexpr int kStaticBytes = 1024;

  int stage_bytes;
  int stages;

  STRAIT_PORTABLE constexpr int bytes() const { return stage_bytes * stages; }
};

}  // namespace strait::cuda
