// Routing for many rows: the choice of experts, then a counting sort by expert.
#include "backend/cuda/device/routing.cuh"
#include "backend/cuda/kernels/expert_tiles.h"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kRowsABlock = 8;
constexpr int kSortThreads = 1024;

struct Arguments {
  Router router;
  ExpertTiles sorted;
  const StepTables::Header* header;
};

__global__ void route_kernel(const __grid_constant__ Arguments a) {
  const int row = blockIdx.x * kRowsABlock + warp_id();
  const int rows = a.header->rows;
  await_previous();
  if (row < rows) a.router.route(row, true);
}

// The order within an expert varies from run to run. No result depends on it.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(const __grid_constant__ Arguments a) {
  __shared__ int counts[kCudaMaxExperts + 1];
  const int routes = a.header->rows * a.router.experts.width;
  if (threadIdx.x <= a.sorted.experts) counts[threadIdx.x] = 0;
  __syncthreads();
  await_previous();

  // Several loads in flight at once, since a lone block has nothing else to hide their latency.
  const auto for_each_route = [&](auto visit) {
    constexpr int kBatch = 8;
    for (int first = threadIdx.x; first < routes; first += kBatch * kSortThreads) {
      int experts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int route = first + i * kSortThreads;
        experts[i] = route < routes ? a.router.experts.data[route] : -1;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (experts[i] >= 0) visit(first + i * kSortThreads, experts[i]);
      }
    }
    __syncthreads();
  };
  for_each_route([&](int, int expert) { atomicAdd(&counts[expert], 1); });

  ExpertTiles::Start start{};
  if (threadIdx.x <= a.sorted.experts) {
#pragma unroll 8
    for (int expert = 0; expert < threadIdx.x; ++expert) {
      start.route += counts[expert];
      start.tile += ceil_div<unsigned>(counts[expert], kExpertTileRows);
    }
    a.sorted.starts[threadIdx.x] = start;
  }
  __syncthreads();
  if (threadIdx.x <= a.sorted.experts) counts[threadIdx.x] = start.route;
  __syncthreads();
  for_each_route(
      [&](int route, int expert) { a.sorted.order[atomicAdd(&counts[expert], 1)] = route; });
}

}  // namespace

void route(const Call& call) {
  const Arguments a{Router::of(call), ExpertTiles::of(call), call.step.header};
  call.start(route_kernel, ceil_div(call.shape.rows(), kRowsABlock), kRowsABlock * kWarp, 0, a);
  call.start(sort_kernel, 1, kSortThreads, 0, a);
}

}  // namespace strait::cuda
