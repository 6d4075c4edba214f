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

struct ReadArguments {
  const uint4* memory;
  int64_t count;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__device__ bool compiled_with_wgmma = true;
#else
__device__ bool compiled_with_wgmma = false;
#endif

__device__ uint32_t read_sink;

__global__ void read_kernel(ReadArguments a) {
  uint32_t mixed = 0;
#pragma unroll 4
  for (int64_t i = thread_in_grid(); i < a.count; i += threads_in_grid()) {
    const uint4 bits = __ldcs(a.memory + i);
    mixed ^= bits.x ^ bits.y ^ bits.z ^ bits.w;
  }
  if (mixed == 1) read_sink = mixed;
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
  ReadArguments a{reinterpret_cast<const uint4*>(memory), bytes / 16};
  read_kernel<<<4 * gpu.multiprocessors, kThreads, 0, gpu.stream>>>(a);
  check(cudaGetLastError());
}

void stamp_time(Gpu& gpu, uint64_t* nanoseconds) {
  gpu.launch(reinterpret_cast<const void*>(stamp_kernel), 1, 1, 0, static_cast<void*>(&nanoseconds),
             true);
}

bool has_fp8_products() {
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
