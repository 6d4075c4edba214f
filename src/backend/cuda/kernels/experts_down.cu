// The end of an MoE layer for up to eight rows: every chosen expert's down projection and the
// shared one, their weighted sum and the residual, if that is one stream. A block takes tiles of 16
// output columns for one row, with a warp on each routed expert and some on the shared one.
#include "backend/cuda/device/weight_stream.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

static_assert(kCudaMaxChosen < kMostStreams);

// Each warp's result for a tile. There are two sets, so that a tile needs one barrier.
using Terms = float[2][kMostStreams][16];

struct Arguments {
  WeightView routed;
  WeightView shared;
  Rows<Act> hidden;
  Rows<int32_t> experts;
  Rows<float> weights;
  Rows<Act> shared_hidden;
  Rows<Act> shared_gate;
  Rows<Act> residual;
  Rows<Act> out;
  Rings rings;
  int rows;
  int blocks;  // of a row

  // Where a warp's input starts, after the rings and the terms.
  STRAIT_PORTABLE int staged_at(int warp) const {
    const int shared_warps = std::max(warp - experts.width, 0);
    return sizeof(Terms) + (warp - shared_warps) * Staging{nullptr, 1, routed.columns}.bytes() +
           shared_warps * Staging{nullptr, 1, shared.columns}.bytes();
  }
};

template <class Layout>
STRAIT_DEVICE void project_down(const Arguments& a, const WeightView& matrix) {
  const int row = blockIdx.x / a.blocks;
  const int block = blockIdx.x % a.blocks;
  const int warp = warp_id();
  const int warps = blockDim.x / kWarp;
  const int chosen = a.experts.width;
  const bool is_shared = warp >= chosen;
  // The kernel before lets this one start only when the routes are in memory.
  const int expert = is_shared ? 0 : __ldcg(&a.experts[row][warp]);
  const float weight = is_shared ? 0 : __ldcg(&a.weights[row][warp]);
  const float shared_weight = a.shared_gate ? sigmoid(__ldcg(a.shared_gate[row])) : 0;
  const Tiling tiling{matrix.rows, 0};
  WeightStream stream(Layout{}, matrix, {block, tiling.tiles(), a.blocks},
                      {is_shared ? warp - chosen : 0, ceil_div(matrix.columns, Layout::kColumns),
                       is_shared ? warps - chosen : 1},
                      a.rings, [=](int tile) { return tiling.rows_of(tile, expert); });
  std::byte* after_rings = shared_memory() + warps * a.rings.bytes;
  Terms& terms = *reinterpret_cast<Terms*>(after_rings);
  const Staging staging{reinterpret_cast<Act*>(after_rings + a.staged_at(warp)), 1, matrix.columns};
  const Act* source = is_shared ? a.shared_hidden[row] : a.hidden[row] + warp * matrix.columns;
  // The ring seldom holds more than a tile, so the second waits in the L2 cache.
  if (block + a.blocks < tiling.tiles() && warp <= chosen && lane_id() == 0)
    prefetch_tile<Layout>(matrix, tiling.rows_of(block + a.blocks, expert));
  // Half a warp finishes a tile.
  const auto column_of = [](int tile) { return 16 * tile + static_cast<int>(threadIdx.x); };
  const auto writes = [&](int tile) { return threadIdx.x < 16 && column_of(tile) < a.out.width; };
  Act residual{};
  const auto load_residual = [&](int tile) {
    if (a.residual && writes(tile)) residual = a.residual[row][column_of(tile)];
  };
  await_previous();
  load_residual(block);
  staging.for_each_piece(source, lane_id() * kPiece, kWarp * kPiece,
                         [&](int column, uint4 bits) { staging.put<Layout>(0, column, bits); });
  __syncwarp();

  int set = 0;
  stream.run(staging, 0, [&](int tile, float4 sums) {
    set ^= 1;
    if (quad_lane() == 0) {
      terms[set][warp][quad()] = is_shared ? sums.x : rounded(sums.x) * weight;
      terms[set][warp][quad() + 8] = is_shared ? sums.z : rounded(sums.z) * weight;
    }
    __syncthreads();
    if (!writes(tile)) return;
    float routed = 0;
    float shared = 0;
#pragma unroll
    for (int i = 0; i < kMostStreams; ++i) {
      const float term = terms[set][i][threadIdx.x];
      if (i < chosen) routed += term;
      if (i >= chosen && i < warps) shared += term;
    }
    a.out[row][column_of(tile)] =
        rounded(routed + rounded(shared) * shared_weight) + static_cast<float>(residual);
    load_residual(tile + a.blocks);
  });
}

__global__ void __launch_bounds__(kMostStreams* kWarp, 2)
    experts_down_kernel(const __grid_constant__ Arguments a) {
  if (blockIdx.x >= a.rows * a.blocks) return hold_place();
  const WeightView matrix = warp_id() < a.experts.width ? a.routed : a.shared;
  with_streamed_layout(matrix, [&]<class Layout>(Layout) { project_down<Layout>(a, matrix); });
}

}  // namespace

void experts_down_matvec(const Call& call) {
  const auto& down = call.op<op::ExpertsDown>();
  const auto& combine = call.op<op::Combine>();
  const auto* add = call.launch.find<op::Add>();
  Arguments a{.routed = call.weight(down.matrix),
              .hidden = call.value(down.x),
              .experts = call.value<int32_t>(down.experts),
              .weights = call.value<float>(combine.weights),
              .residual = call.value(add != nullptr ? add->residual : kNoValue),
              .out = call.value(add != nullptr ? add->out : combine.out)};
  int warps = a.experts.width;
  const ChunkShape routed = streamed_chunks_of(a.routed);
  int stage = routed.bytes;
  if (const auto* project = call.launch.find<op::Project>()) {
    a.shared_hidden = call.value(project->x);
    a.shared_gate = call.value(combine.shared_gate);
    a.shared = call.weight(project->segments.front().matrix);
    const ChunkShape shared = streamed_chunks_of(a.shared);
    warps = std::min(warps + ceil_div(shared.tile_bytes(), routed.tile_bytes()), kMostStreams);
    stage = std::max(stage, shared.bytes);
  }
  a.rings = size_rings(call.gpu, warps, a.staged_at(warps), stage, 2 * stage);
  a.rows = call.rows(combine.out);
  const int tiles = Tiling{a.routed.rows, 0}.tiles();
  const int multiprocessors = call.gpu.multiprocessors;
  // A second tile waits for the first, so a few blocks more than multiprocessors are quicker.
  const bool doubles_up = a.rows > 1 || 4 * tiles <= 5 * multiprocessors;
  a.blocks = blocks_for(tiles, (doubles_up ? 2 : 1) * multiprocessors / a.rows);
  call.start_on_half(experts_down_kernel, a.rows * a.blocks, warps * kWarp,
                     warps * a.rings.bytes + a.staged_at(warps), a);
}

}  // namespace strait::cuda
