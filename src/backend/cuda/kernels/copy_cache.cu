// Copies whole pages or slots, so that a sequence can go on from what others share.
#include <algorithm>

#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int64_t kBytesABlock = 128 << 10;

struct Arguments {
  std::byte* cache;
  const CacheRegion* regions;
  const CacheCopy* copies;
};

template <class Word>
STRAIT_DEVICE void copy_share(const std::byte* from, std::byte* to, int64_t bytes) {
  const int64_t end = min(bytes, (blockIdx.y + 1) * kBytesABlock);
#pragma unroll 4
  for (int64_t at = blockIdx.y * kBytesABlock + threadIdx.x * sizeof(Word); at < end;
       at += kThreads * sizeof(Word)) {
    *reinterpret_cast<Word*>(to + at) = __ldg(reinterpret_cast<const Word*>(from + at));
  }
}

// The grid is (copies, shares of the largest region, regions).
__global__ void copy_kernel(const __grid_constant__ Arguments a) {
  // One thread reads the host's lists, since each read crosses the bus.
  __shared__ int64_t from, to, bytes;
  if (threadIdx.x == 0) {
    const CacheRegion region = a.regions[blockIdx.z];
    const CacheCopy copy = a.copies[blockIdx.x];
    bytes = region.bytes;
    from = region.offset + copy.from * bytes;
    to = region.offset + copy.to * bytes;
  }
  __syncthreads();
  if (bytes % sizeof(uint4) == 0) {
    copy_share<uint4>(a.cache + from, a.cache + to, bytes);
  } else {
    copy_share<uint8_t>(a.cache + from, a.cache + to, bytes);
  }
}

}  // namespace

void copy_cache(Gpu& gpu, std::span<const CacheRegion> regions, std::span<const CacheCopy> copies) {
  if (copies.empty()) return;
  const int64_t largest = std::ranges::max(regions, {}, &CacheRegion::bytes).bytes;
  Arguments a{gpu.cache, regions.data(), copies.data()};
  gpu.launch(reinterpret_cast<const void*>(copy_kernel),
             dim3(copies.size(), ceil_div(largest, kBytesABlock), regions.size()), kThreads, 0, &a,
             false);
}

}  // namespace strait::cuda
