#pragma once

#include "backend/cuda/kernels/kernels.h"
#include "backend/cuda/resources.h"

namespace strait::cuda {

// The pinned memory through which one step goes to the device and its result comes back.
class Mailbox {
 public:
  explicit Mailbox(const Limits& limits);

  // Fills the host's tables. The device's side of the upload is left to the caller.
  StepUpload post(const Step& step);

  // Marks the end of the step's kernels.
  void seal(cudaStream_t stream);

  void await(StepResult& result) const;

 private:
  PinnedMemory memory_;
  StepTables tables_;
  StepTables::Header header_{};
  Event done_;
};

}  // namespace strait::cuda
