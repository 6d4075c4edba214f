// Routing for many rows: the choice of experts, then a counting sort by expert. Each block takes a
// run of the rows, and a lone block does both in one kernel.
#include "backend/cuda/device/routing.cuh"
#include "backend/cuda/kernels/expert_tiles.h"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarp;
static_assert(kCudaMaxExperts <= kThreads);

struct Arguments {
  Router router;
  ExpertTiles sorted;
  int32_t* counts;  // of each block's routes to each expert
  const StepTables::Header* header;
  int rows_a_block;

  STRAIT_DEVICE int experts() const { return router.logits.width; }
  STRAIT_DEVICE int first_row() const { return blockIdx.x * rows_a_block; }
  STRAIT_DEVICE int end_row() const { return min(first_row() + rows_a_block, header->rows); }
};

// Thread e brings the count of expert e's routes, and of those in earlier blocks. The order within
// an expert varies from run to run, and no result depends on it.
STRAIT_DEVICE void place_routes(const Arguments& a, int end_row, int count, int earlier) {
  __shared__ int2 of_warps[kWarps];
  __shared__ int next_place[kThreads];
  const int chosen = a.router.experts.width;
  const int end = end_row * chosen;
  int route = a.first_row() * chosen + threadIdx.x;
  int expert = route < end ? a.router.experts.data[route] : 0;

  const int tiles = ceil_div(count, kCudaTileRows);
  const int2 through{sum_through_lane(count), sum_through_lane(tiles)};
  const int warp = warp_id();
  if (lane_id() == kWarp - 1) of_warps[warp] = through;
  __syncthreads();
  const int2 other = lane_id() < warp ? of_warps[lane_id()] : int2{};
  const int first = __reduce_add_sync(kAllLanes, other.x) + through.x - count;
  const int end_tile = __reduce_add_sync(kAllLanes, other.y) + through.y;
  next_place[threadIdx.x] = first + earlier;
  if (blockIdx.x == 0) {
    if (threadIdx.x == kThreads - 1) *a.sorted.count = end_tile;
    // An expert's tiles are about equal, since a narrow one waits for its weights.
    const int each = round_up(ceil_div(count, max(tiles, 1)), 32);
    for (int i = 0; i < tiles; ++i) {
      a.sorted.tiles[end_tile - tiles + i] = {static_cast<int>(threadIdx.x), first + i * each,
                                              min(each, count - i * each)};
    }
  }
  __syncthreads();
  while (route < end) {
    a.sorted.order[atomicAdd(&next_place[expert], 1)] = route;
    route += kThreads;
    if (route < end) expert = a.router.experts.data[route];
  }
}

__global__ void __launch_bounds__(kThreads) route_kernel(const __grid_constant__ Arguments a) {
  __shared__ int counts[kThreads];
  counts[threadIdx.x] = 0;
  const int end_row = a.end_row();
  __syncthreads();
  await_previous();
  for (int row = a.first_row() + warp_id(); row < end_row; row += kWarps) {
    const int chosen = a.router.experts.width;
    const uint32_t bid = choose_experts(a.router.logits[row], a.experts(), chosen);
    store_routes(a.router, row, bid);
    if (lane_id() < chosen) atomicAdd(&counts[expert_of(bid)], 1);
  }
  __syncthreads();
  if (gridDim.x == 1) return place_routes(a, end_row, counts[threadIdx.x], 0);
  if (threadIdx.x < a.experts())
    a.counts[blockIdx.x * a.experts() + threadIdx.x] = counts[threadIdx.x];
}

__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Arguments a) {
  const int end_row = a.end_row();
  await_previous();
  int count = 0;
  int earlier = 0;
  if (threadIdx.x < a.experts()) {
#pragma unroll 16
    for (int block = 0; block < gridDim.x; ++block) {
      const int theirs = a.counts[block * a.experts() + threadIdx.x];
      count += theirs;
      earlier += block < blockIdx.x ? theirs : 0;
    }
  }
  place_routes(a, end_row, count, earlier);
}

}  // namespace

void route(const Call& call) {
  const int rows = call.shape.rows();
  const int blocks = std::min(ceil_div(rows, kWarps), kCudaRoutingBlocks);
  const Arguments a{Router::of(call, call.op<op::Route>()), ExpertTiles::of(call),
                    call.value<int32_t>(call.launch.scratch[2]).data, call.step.header,
                    ceil_div(rows, blocks)};
  call.start(route_kernel, blocks, kThreads, 0, a);
  if (blocks > 1) call.start(sort_kernel, blocks, kThreads, 0, a);
}

}  // namespace strait::cuda
