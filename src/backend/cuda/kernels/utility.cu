// Kernels for loading and measuring, which no step runs.
#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 512;

STRAIT_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
STRAIT_DEVICE int64_t threads_in_grid() { return int64_t{gridDim.x} * kThreads; }

struct FillArguments {
  void* target;
  DType dtype;
  int64_t count;
  DummyGenerator generator;
};

__global__ void fill_kernel(FillArguments a) {
  for (int64_t i = thread_in_grid(); i < a.count; i += threads_in_grid()) {
    const float value = a.generator(i);
    if (a.dtype == DType::kBF16) {
      static_cast<__nv_bfloat16*>(a.target)[i] = value;
    } else if (a.dtype == DType::kF16) {
      static_cast<__half*>(a.target)[i] = value;
    } else {
      static_cast<float*>(a.target)[i] = value;
    }
  }
}

#ifdef STRAIT_HOPPER
__device__ bool compiled_with_wgmma = true;
#else
__device__ bool compiled_with_wgmma = false;
#endif

__device__ uint32_t read_sink;

constexpr int kReadsAThread = 8;

__global__ void read_kernel(const uint4* memory) {
  let_next_start();
  const uint4* mine = memory + int64_t{blockIdx.x} * kThreads * kReadsAThread + threadIdx.x;
  uint32_t mixed = 0;
#pragma unroll
  for (int i = 0; i < kReadsAThread; ++i) {
    const uint4 bits = __ldg(mine + i * kThreads);
    mixed ^= bits.x ^ bits.y ^ bits.z ^ bits.w;
  }
  if (mixed == 1) read_sink = mixed;
  if (blockIdx.x + 1 == gridDim.x) wait_for_previous();
}

// Lets the next kernel start at once, so that it overlaps with the one before as it does otherwise.
__global__ void stamp_kernel(uint64_t* nanoseconds) {
  let_next_start();
  wait_for_previous();
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  *nanoseconds = now;
}

}  // namespace

void fill_dummy(Gpu& gpu, std::byte* target, DType dtype, int64_t count, DummyGenerator generator) {
  FillArguments a{target, dtype, count, generator};
  gpu.launch(reinterpret_cast<const void*>(fill_kernel), 4 * gpu.multiprocessors, kThreads, 0, &a,
             false);
}

void read_through(Gpu& gpu, const std::byte* memory, int64_t bytes) {
  // Reads in a row overlap, so that no gap between them counts against the memory.
  gpu.launch(reinterpret_cast<const void*>(read_kernel),
             bytes / (sizeof(uint4) * kThreads * kReadsAThread), kThreads, 0,
             static_cast<void*>(&memory), true);
}

void stamp_time(Gpu& gpu, uint64_t* nanoseconds) {
  gpu.launch(reinterpret_cast<const void*>(stamp_kernel), 1, 1, 0, static_cast<void*>(&nanoseconds),
             true);
}

bool runs_hopper_code() {
  bool compiled = false;
  check(cudaMemcpyFromSymbol(&compiled, compiled_with_wgmma, sizeof(compiled)));
  return compiled;
}

bool has_dependent_launch() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, stamp_kernel));
  return attributes.ptxVersion >= 90;
}

}  // namespace strait::cuda
