#pragma once

#include "backend/cuda/device/basics.cuh"

namespace strait::cuda {

// An address in shared memory.
using Shared = uint32_t;

// The block's dynamic shared memory, aligned as the tensor cores' swizzle needs.
STRAIT_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

STRAIT_DEVICE Shared shared_address(const void* pointer) {
  return static_cast<Shared>(__cvta_generic_to_shared(pointer));
}

template <class T>
STRAIT_DEVICE T* pointer_to(Shared address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Starts a copy of 16 bytes, or of 16 zeros unless `valid`.
STRAIT_DEVICE void copy_async(Shared target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

struct Copy {
  STRAIT_DEVICE void operator()(Shared target, const void* source, bool valid) const {
    copy_async(target, source, valid);
  }
};

// The same for what a step reads only once. It leaves the L2 cache first, which keeps the kernels'
// code and the activations there. `target` must come from opaque().
struct CopyOnce {
  STRAIT_DEVICE void operator()(Shared target, const void* source, bool valid) const {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target),
                 "l"(source), "r"(valid ? 16 : 0), "l"(policy)
                 : "memory");
  }
};

// Hides from ptxas that part of an address is the same in all lanes. In CUDA 13.0 it makes an
// illegal instruction of a copy that has both such a part and a cache policy.
STRAIT_DEVICE Shared opaque(Shared address) {
  return __shfl_sync(kAllLanes, address + lane_id(), lane_id()) - lane_id();
}

STRAIT_DEVICE void copy_word_async(Shared target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

STRAIT_DEVICE void copy_two_words_async(Shared target, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 8 : 0)
               : "memory");
}

STRAIT_DEVICE void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// Closes a group of copies.
STRAIT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

inline constexpr int kMaxStages = 5;

// Waits until at most kPending of this thread's groups are unfinished.
template <int kPending>
STRAIT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The same for any count below kMaxStages. A run of predicated instructions is quicker than a jump.
template <int kCase = kMaxStages - 1>
STRAIT_DEVICE void wait_for_copies(int pending) {
  asm volatile("{.reg .pred p; setp.le.s32 p, %0, %1; @p cp.async.wait_group %1;}" ::"r"(pending),
               "n"(kCase)
               : "memory");
  if constexpr (kCase > 0) wait_for_copies<kCase - 1>(pending);
}

// The tensor cores and the copy engine reach shared memory by a way of their own. This puts their
// accesses after those that this thread has made or waited for.
STRAIT_DEVICE void fence_for_engines() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Makes what every thread has written, or copied and waited for, visible to the block and its
// tensor cores.
STRAIT_DEVICE void publish() {
  fence_for_engines();
  __syncthreads();
}

// Passes `count` items through a ring of `stages` buffers that the whole block shares.
// fetch(item, stage) starts an item's copies.
template <class Fetch>
class Pipeline {
 public:
  STRAIT_DEVICE Pipeline(int count, int stages, Fetch fetch)
      : count_(count), stages_(stages), fetch_(fetch) {}

  STRAIT_DEVICE void prime() {
    for (int i = 0; i < max(stages_ - 1, 1); ++i) fetch_next();
  }

  // Waits for the next item and returns its stage. In arrived(stage) a thread may rework what it
  // copied itself, or wait for the copy engine and rework that, before the others see it.
  template <class Arrived>
  STRAIT_DEVICE int acquire(Arrived arrived) {
    if (stages_ == 1 && started_) {
      __syncthreads();
      fetch_next();
    }
    started_ = true;
    wait_for_copies(max(stages_ - 2, 0));
    arrived(read_stage_);
    publish();
    return advance(read_stage_);
  }

  STRAIT_DEVICE int acquire() {
    return acquire([](int) {});
  }

  // Refills the stage before the acquired one. Call it once an item, best while products run.
  STRAIT_DEVICE void refill() {
    if (stages_ > 1) fetch_next();
  }

 private:
  STRAIT_DEVICE int advance(int& stage) const {
    const int current = stage;
    stage = stage + 1 == stages_ ? 0 : stage + 1;
    return current;
  }

  STRAIT_DEVICE void fetch_next() {
    if (fetched_ < count_) fetch_(fetched_++, advance(write_stage_));
    commit_copies();
  }

  int count_;
  int stages_;
  Fetch fetch_;
  int fetched_ = 0;
  int read_stage_ = 0;
  int write_stage_ = 0;
  bool started_ = false;
};

}  // namespace strait::cuda
