// The kernel of Hopper's products with many rows; direct_matmul.h has its plan.
#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/kernels/direct_matmul.h"
#ifdef STRAIT_HOPPER
#include "backend/cuda/device/direct_results.cuh"
#endif

namespace strait::cuda::direct {
namespace {

#ifdef STRAIT_HOPPER
STRAIT_DEVICE void multiply_tiles(const Arguments& a, int warp) {
  await_input(a);
  for (Turn turn(a.ring);;) {
    turn.await_full();
    if (tile_of(turn).end_chunk == 0) return;
    const Tile tile = tile_of(turn);
    const Product& p = a.products[tile.product];
    const int route = threadIdx.x < tile.rows.count ? tile.route(a, threadIdx.x) : 0;
    Sums sums;
    if (p.bias.data != nullptr && tile.first_chunk == 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = max(tile.weight_row(p, half), 0) + feature_of(warp);
        const float bias[] = {element(p.bias, min(row, p.matrix.rows - 1)),
                              element(p.bias, min(row + 8, p.matrix.rows - 1))};
        for (Accumulator& each : sums[half])
          each.for_each([&](float& sum, int lower, int) { sum = bias[lower]; });
      }
    }
    accumulate_tile(a, tile, sums, warp, turn);
    if (p.logits) {
      write_logits(p, tile, sums, warp);
      continue;
    }
    sync_multipliers();
    if (a.splits > 1) return write_split(p, tile, sums, warp, a.splits);
    if (threadIdx.x < kCudaTileRows) memory().routes[threadIdx.x] = route;
    p.gated ? write_whole<true>(p, tile, sums, warp) : write_whole<false>(p, tile, sums, warp);
    if (a.relay_ratio > 0 && tile.product == 0) {
      sync_multipliers();
      if (threadIdx.x == 0) relay(a, tile);
    }
  }
}

#endif

// No schedule asks for it on other cards; see DeviceInfo::hopper.
__global__ void __launch_bounds__(kThreads, 1) direct_kernel(const __grid_constant__ Arguments a) {
#ifdef STRAIT_HOPPER
  touch_arguments(a.products, warp_id());
  open_barriers(warp_id());
  publish();
  if (const int warp = warp_id(); warp < kMultipliers / kWarp) {
    grow_registers<224>();
    multiply_tiles(a, warp);
  } else {
    shrink_registers<56>();
    if (threadIdx.x >= kThreads - kGatherers) {
      gather_inputs(a, threadIdx.x % kGatherers);
    } else {
      copy_weights(a, warp % 2);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
  await_previous();  // the only wait of a kernel that runs `beside_previous`
#endif
}

}  // namespace

void start(Gpu& gpu, Arguments& a, int blocks) {
  gpu.launch(reinterpret_cast<const void*>(direct_kernel), blocks, kThreads, gpu.ring_room(), &a,
             true, a.splits);
}

int most_clusters(Gpu& gpu, int splits) {
  return gpu.most_clusters(reinterpret_cast<const void*>(direct_kernel), kThreads, gpu.ring_room(),
                           splits);
}

}  // namespace strait::cuda::direct
