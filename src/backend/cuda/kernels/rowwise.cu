// Kernels that pass once over their rows.
#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 256;

struct EmbedArguments {
  const StepTables::Row* rows;
  WeightView table;
  Rows<int32_t> history;
  Rows<Act> out;
};

__global__ void embed_kernel(const __grid_constant__ EmbedArguments a) {
  await_previous();
  const StepTables::Row row = a.rows[blockIdx.x];
  if (threadIdx.x == 0 && row.page >= 0)
    a.history[row.page][row.position % kPageTokens] = row.token;
  for (int i = threadIdx.x * kPiece; i < a.out.width; i += kThreads * kPiece) {
    piece_of(a.table, int64_t{row.token} * a.out.width + i).store(a.out[blockIdx.x] + i);
  }
}

// [Combine] [Add or SelectOutputs] [Norm]
struct ResidualNormArguments {
  Rows<Act> x;
  const StepTables::Output* selection;
  Rows<Act> update;  // added as it is, or the shared expert of a Combine
  Rows<Act> routed;
  Rows<float> weights;
  Rows<Act> shared_gate;
  Rows<Act> sum;
  NormView norm;
  Rows<Act> normed;
};

STRAIT_DEVICE Piece combined(const ResidualNormArguments& a, int row, int column) {
  Piece sum{};
  const auto add = [&](const Act* source, float weight) {
    const Piece part(source + column);
    sum = Piece::of([&](int i) { return sum[i] + weight * part[i]; });
  };
#pragma unroll 4
  for (int choice = 0; choice < a.weights.width; ++choice) {
    add(a.routed[row] + choice * a.x.width, a.weights[row][choice]);
  }
  if (a.update) add(a.update[row], sigmoid(*a.shared_gate[row]));
  return Piece(sum.bits());
}

__global__ void __launch_bounds__(kThreads)
    residual_norm_kernel(const __grid_constant__ ResidualNormArguments a) {
  constexpr int kMostPieces = kCudaMaxHidden / kPiece / kThreads;
  const int row = blockIdx.x;
  const Act* x = a.x[a.selection != nullptr ? a.selection[row].row : row];
  await_previous();
  uint4 kept[kMostPieces];
  float squares = 0;
#pragma unroll
  for (int n = 0; n < kMostPieces; ++n) {
    const int column = (n * kThreads + threadIdx.x) * kPiece;
    if (column >= a.x.width) break;
    kept[n] = *reinterpret_cast<const uint4*>(x + column);
    if (a.routed || a.update) {
      const Piece update = a.routed ? combined(a, row, column) : Piece(a.update[row] + column);
      const Piece residual(kept[n]);
      kept[n] = Piece::of([&](int i) { return residual[i] + update[i]; }).bits();
    }
    if (a.sum) *reinterpret_cast<uint4*>(a.sum[row] + column) = kept[n];
    squares += Piece(kept[n]).sum_of_squares();
  }
  if (!a.normed) return;
  const float scale = inverse_rms(a.norm, reduce_block<kThreads>(squares, Sum{}), a.x.width);
#pragma unroll
  for (int n = 0; n < kMostPieces; ++n) {
    const int column = (n * kThreads + threadIdx.x) * kPiece;
    if (column >= a.x.width) break;
    normalised(Piece(kept[n]), scale, a.norm, piece_of(a.norm.weight, column))
        .store(a.normed[row] + column);
  }
}

struct SwiGluArguments {
  Rows<Act> gate;
  Rows<Act> up;
  Rows<Act> out;
  int rows;
};

__global__ void swiglu_kernel(const __grid_constant__ SwiGluArguments a) {
  const int pieces = a.out.width / kPiece;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int row = index / pieces;
  const int column = index % pieces * kPiece;
  await_previous();
  if (row >= a.rows) return;
  const Piece gate(a.gate[row] + column);
  const Piece up(a.up[row] + column);
  Piece::of([&](int i) { return silu(gate[i]) * up[i]; }).store(a.out[row] + column);
}

}  // namespace

void embed(const Call& call) {
  const auto& op = call.op<op::Embed>();
  call.start(
      embed_kernel, call.shape.rows(), kThreads, 0,
      {call.step.rows, call.weight(op.table), call.value<int32_t>(op.history), call.value(op.out)});
}

void residual_norm(const Call& call) {
  ResidualNormArguments a{};
  int rows = call.shape.rows();
  if (const auto* norm = call.launch.find<op::Norm>()) {
    a.x = call.value(norm->x);
    a.norm = call.norm(norm->norm);
    a.normed = call.value(norm->out);
  }
  if (const auto* select = call.launch.find<op::SelectOutputs>()) {
    a.x = call.value(select->x);
    a.selection = call.step.outputs;
    a.sum = call.value(select->out);
    rows = call.shape.outputs;
  }
  if (const auto* add = call.launch.find<op::Add>()) {
    a.x = call.value(add->residual);
    a.update = call.value(add->update);
    a.sum = call.value(add->out);
  }
  if (const auto* combine = call.launch.find<op::Combine>()) {
    a.routed = call.value(combine->routed);
    a.weights = call.value<float>(combine->weights);
    a.update = call.value(combine->shared);
    a.shared_gate = call.value(combine->shared_gate);
  }
  call.start(residual_norm_kernel, rows, kThreads, 0, a);
}

void swiglu(const Call& call) {
  const auto& op = call.op<op::SwiGlu>();
  const SwiGluArguments a{call.value(op.gate), call.value(op.up), call.value(op.out),
                          call.shape.rows()};
  call.start(swiglu_kernel, ceil_div(a.rows * (a.out.width / kPiece), kThreads), kThreads, 0, a);
}

}  // namespace strait::cuda
