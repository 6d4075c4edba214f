#pragma once

#include "backend/cuda/kernels/kernels.h"
#include "backend/cuda/resources.h"

namespace strait::cuda {

// The pinned memory through which one step goes to the device and its result comes back.
class Mailbox {
 public:
  explicit Mailbox(const Schedule& schedule);

  // Queues the step's copies of pages and slots.
  void post_copies(Gpu& gpu, const Step& step);

  std::byte* ngram_rows() const { return ngram_rows_; }

  // Fills the host's tables. The device's side of the upload is left to the caller.
  StepUpload post(const Step& step);

  // Marks the end of the step's kernels.
  void seal(cudaStream_t stream);

  void await(StepResult& result) const;

 private:
  template <class T>
  T* pin(int64_t count);
  std::span<const CacheRegion> pin_regions(const Schedule& schedule, Extent extent);

  std::vector<PinnedMemory> memory_;
  StepTables tables_;
  std::span<const CacheRegion> page_regions_;
  std::span<const CacheRegion> slot_regions_;
  CacheCopy* copies_ = nullptr;
  uint32_t* masks_ = nullptr;
  std::byte* ngram_rows_ = nullptr;
  StepTables::Header header_{};
  bool reports_likeliest_ = false;
  Event done_;
};

}  // namespace strait::cuda
