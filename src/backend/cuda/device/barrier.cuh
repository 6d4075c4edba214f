#pragma once

#include "backend/cuda/device/async_copy.cuh"

namespace strait::cuda {

// A barrier in shared memory. Its phase ends when all have arrived and, on Hopper, all expected
// bytes have come.
class Barrier {
 public:
  STRAIT_DEVICE void open(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  STRAIT_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
#ifdef STRAIT_HOPPER
  // At the same barrier of a block of the cluster.
  STRAIT_DEVICE void arrive_in(int rank) {
    asm volatile(
        "{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [far];}" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  STRAIT_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  STRAIT_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
#endif
  // Arrives once this thread's copy_async() calls are done, without waiting for them.
  STRAIT_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
  // Phases count from 0, and phase -1 is over from the start.
  STRAIT_DEVICE void await(int phase) {
#if __CUDA_ARCH__ >= 900
#define STRAIT_POLL "try_wait"
#else
#define STRAIT_POLL "test_wait"
#endif
    asm volatile("{.reg .pred p; again: mbarrier." STRAIT_POLL
                 ".parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(address()),
                 "r"(phase & 1)
                 : "memory");
#undef STRAIT_POLL
  }
  STRAIT_DEVICE Shared address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

}  // namespace strait::cuda
