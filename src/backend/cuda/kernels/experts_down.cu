// The end of an MoE layer for up to eight rows: every chosen expert's down projection and the
// shared one, their weighted sum and the residual. A block takes tiles of 16 output columns for one
// row, with one or two warps on each expert.
#include "backend/cuda/device/weight_stream.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kMaxWarps = 22;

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
  int warps_each;
  int ring_bytes;

  // Where an expert's input lies in shared memory, in elements. The shared expert comes last.
  STRAIT_PORTABLE int staged_at(int expert) const {
    return expert * StagedRows::padded(routed.columns);
  }
};

// Few enough registers that 18 warps leave half of a multiprocessor's to the next kernel.
__global__ void __maxnreg__(56) experts_down_kernel(const __grid_constant__ Arguments a) {
  __shared__ float partials[2][kMaxWarps][16];
  __shared__ float weights[kMaxWarps];
  const int row = blockIdx.y;
  const int warp = warp_id();
  const int warps = blockDim.x / kWarp;
  const int choice = warp / a.warps_each;
  const bool is_shared = choice == a.experts.width;
  const WeightView matrix = is_shared ? a.shared : a.routed;
  const int expert = is_shared ? 0 : __ldcg(&a.experts[row][choice]);
  const int chunks = chunks_of(matrix);
  const int each = ceil_div(chunks, a.warps_each);
  const Strided mine{warp % a.warps_each * each, min((warp % a.warps_each + 1) * each, chunks), 1};
  const Tiling tiling{matrix.rows, 0};
  WeightStream stream(matrix,
                      {static_cast<int>(blockIdx.x), tiling.tiles(), static_cast<int>(gridDim.x)},
                      mine, shared_memory() + warp * a.ring_bytes, a.ring_bytes,
                      [=](int tile) { return tiling.rows_of(tile, expert); });
  await_previous();

  const Act* source = is_shared ? a.shared_hidden[row] : a.hidden[row] + choice * matrix.columns;
  Act* staged =
      reinterpret_cast<Act*>(shared_memory() + warps * a.ring_bytes) + a.staged_at(choice);
  const float weight = is_shared ? static_cast<float>(*a.shared_gate[row]) : a.weights[row][choice];
  for (int i = mine.first * chunk_columns(matrix) + lane_id() * kPiece;
       i < mine.end * chunk_columns(matrix); i += kWarp * kPiece) {
    *reinterpret_cast<uint4*>(staged + i) =
        i < matrix.columns ? *reinterpret_cast<const uint4*>(source + i) : uint4{};
  }
  weights[choice] = is_shared ? sigmoid(weight) : weight;
  __syncwarp();

  // Half a warp adds up one column, with a lane for each expert.
  const int column_in_tile = threadIdx.x / 16;
  const int lane_choice = threadIdx.x % 16;
  const auto writes = [&](int tile) {
    return lane_choice == 0 && column_in_tile < 16 && 16 * tile + column_in_tile < a.out.width;
  };
  Act residual{};
  int set = 0;
  stream.run(
      StagedRows(staged, 1, 0),
      [&](int tile) {
        if (writes(tile)) residual = a.residual[row][16 * tile + column_in_tile];
      },
      [&](int tile, float4 sums) {
        set ^= 1;
        if (quad_lane() == 0) {
          partials[set][warp][quad()] = sums.x;
          partials[set][warp][quad() + 8] = sums.z;
        }
        __syncthreads();
        for (int column = column_in_tile; column < 16; column += 2 * warps) {
          float sum = 0;
          if (const int first = lane_choice * a.warps_each; first < warps) {
            sum = partials[set][first][column];
            if (a.warps_each == 2) sum += partials[set][first + 1][column];
            sum = rounded(sum) * weights[lane_choice];
          }
          sum = reduce_lanes<16>(sum, Sum{});
          if (const int at = 16 * tile + column; lane_choice == 0 && at < a.out.width) {
            if (column != column_in_tile) residual = a.residual[row][at];
            a.out[row][at] = rounded(sum) + static_cast<float>(residual);
          }
        }
      });
}

}  // namespace

void experts_down_matvec(const Call& call) {
  const auto& down = call.op<op::ExpertsDown>();
  const auto& combine = call.op<op::Combine>();
  const auto& add = call.op<op::Add>();
  Arguments a{.hidden = call.value(down.x),
              .experts = call.value<int32_t>(down.experts),
              .weights = call.value<float>(combine.weights),
              .routed = call.weight(down.matrix),
              .residual = call.value(add.residual),
              .out = call.value(add.out)};
  int experts = a.experts.width;
  int staged = a.staged_at(experts);
  int stage = stage_bytes(a.routed);
  if (const auto* shared = call.launch.find<op::Project>()) {
    a.shared_hidden = call.value(shared->x);
    a.shared_gate = call.value(combine.shared_gate);
    a.shared = call.weight(shared->segments.front().matrix);
    experts += 1;
    staged += StagedRows::padded(a.shared.columns);
    stage = std::max(stage, stage_bytes(a.shared));
  }
  a.warps_each = 2 * experts <= kMaxWarps ? 2 : 1;
  const int warps = experts * a.warps_each;
  const int staged_bytes = staged * static_cast<int>(sizeof(Act));
  a.ring_bytes = ring_bytes(call.gpu, warps, staged_bytes + 3072, stage);
  const int tiles = Tiling{a.routed.rows, 0}.tiles();
  const int rows = call.rows(add.out);
  const int blocks = ceil_div(tiles, ceil_div(tiles * rows, call.gpu.multiprocessors));
  call.start(experts_down_kernel, dim3(blocks, rows), warps * kWarp,
             warps * a.ring_bytes + staged_bytes, a);
}

}  // namespace strait::cuda
