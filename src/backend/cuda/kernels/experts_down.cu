// The end of an MoE layer for up to eight rows: every chosen expert's down projection and the
// shared one, their weighted sum and the residual, if that is one stream. A block takes tiles of 16
// output columns for one row, with a warp on each expert.
#include "backend/cuda/device/weight_stream.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kMaxWarps = kCudaMaxChosen + 1;

struct Arguments {
  Rows<Act> hidden;
  Rows<int32_t> experts;
  Rows<float> weights;
  WeightView routed;
  Rows<Act> shared_hidden;
  Rows<Act> shared_gate;
  WeightView shared;
  Rows<Act> residual;
  Rows<Act> out;
  Rings rings;

  // Where an expert's input lies in shared memory, in elements. The shared expert comes last.
  STRAIT_PORTABLE int staged_at(int choice) const {
    return choice * StagedRows::padded(routed.columns);
  }
};

// Each expert's weighted result for a tile. There are two sets, so that a tile needs one barrier.
using Terms = float[2][kMaxWarps][16];

template <class Layout>
STRAIT_DEVICE void project_down(const Arguments& a, const WeightView& matrix, Terms& terms) {
  const int row = blockIdx.y;
  const int choice = warp_id();
  const int warps = blockDim.x / kWarp;
  const bool is_shared = choice == a.experts.width;
  // The kernel before lets this one start only when the routes are in memory.
  const int expert = is_shared ? 0 : __ldcg(&a.experts[row][choice]);
  const Tiling tiling{matrix.rows, 0};
  WeightStream stream(Layout{}, matrix,
                      {static_cast<int>(blockIdx.x), tiling.tiles(), static_cast<int>(gridDim.x)},
                      {0, ceil_div(matrix.columns, Layout::kColumns), 1}, a.rings,
                      [=](int tile) { return tiling.rows_of(tile, expert); });
  const Act* source = is_shared ? a.shared_hidden[row] : a.hidden[row] + choice * matrix.columns;
  Act* staged =
      reinterpret_cast<Act*>(shared_memory() + warps * a.rings.bytes) + a.staged_at(choice);
  const float weight =
      is_shared ? sigmoid(__ldcg(a.shared_gate[row])) : __ldcg(&a.weights[row][choice]);
  await_previous();

#pragma unroll 2
  for (int i = lane_id() * kPiece; i < StagedRows::padded(matrix.columns); i += kWarp * kPiece) {
    *reinterpret_cast<uint4*>(staged + i) = LoneRow::staged<Layout>(
        i < matrix.columns ? *reinterpret_cast<const uint4*>(source + i) : uint4{}, 1);
  }
  __syncwarp();

  const auto column_of = [](int tile) { return 16 * tile + static_cast<int>(threadIdx.x); };
  const auto writes = [&](int tile) { return threadIdx.x < 16 && column_of(tile) < a.out.width; };
  Act residual{};
  int set = 0;
  stream.run(
      staged, 0, 1,
      [&](int tile) {
        if (a.residual && writes(tile)) residual = a.residual[row][column_of(tile)];
      },
      [&](int tile, float4 sums) {
        set ^= 1;
        if (quad_lane() == 0) {
          terms[set][choice][quad()] = rounded(sums.x) * weight;
          terms[set][choice][quad() + 8] = rounded(sums.z) * weight;
        }
        __syncthreads();
        if (!writes(tile)) return;
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < kMaxWarps; ++warp)
          sum += warp < warps ? terms[set][warp][threadIdx.x] : 0;
        a.out[row][column_of(tile)] = rounded(sum) + static_cast<float>(residual);
      });
}

// Few enough registers that twelve warps leave half of a multiprocessor's to another kernel.
__global__ void __maxnreg__(80) experts_down_kernel(const __grid_constant__ Arguments a) {
  __shared__ Terms terms;
  const WeightView& matrix = warp_id() < a.experts.width ? a.routed : a.shared;
  with_streamed_layout(matrix,
                       [&]<class Layout>(Layout) { project_down<Layout>(a, matrix, terms); });
}

}  // namespace

void experts_down_matvec(const Call& call) {
  const auto& down = call.op<op::ExpertsDown>();
  const auto& combine = call.op<op::Combine>();
  const auto* add = call.launch.find<op::Add>();
  Arguments a{.hidden = call.value(down.x),
              .experts = call.value<int32_t>(down.experts),
              .weights = call.value<float>(combine.weights),
              .routed = call.weight(down.matrix),
              .residual = call.value(add != nullptr ? add->residual : kNoValue),
              .out = call.value(add != nullptr ? add->out : combine.out)};
  int warps = a.experts.width;
  int staged = a.staged_at(warps);
  int stage = stage_bytes(a.routed);
  if (const auto* shared = call.launch.find<op::Project>()) {
    a.shared_hidden = call.value(shared->x);
    a.shared_gate = call.value(combine.shared_gate);
    a.shared = call.weight(shared->segments.front().matrix);
    warps += 1;
    staged += StagedRows::padded(a.shared.columns);
    stage = std::max(stage, stage_bytes(a.shared));
  }
  const int staged_bytes = staged * static_cast<int>(sizeof(Act));
  a.rings = size_rings(call.gpu, warps, staged_bytes + sizeof(Terms), stage);
  const int tiles = Tiling{a.routed.rows, 0}.tiles();
  const int rows = call.rows(combine.out);
  const int places = std::min(rows, 2) * call.gpu.multiprocessors;
  const int blocks = blocks_for(tiles, places / rows);
  call.start(experts_down_kernel, dim3(blocks, rows), warps * kWarp,
             warps * a.rings.bytes + staged_bytes, a);
}

}  // namespace strait::cuda
