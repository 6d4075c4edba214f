// Kernels that pass once over their rows.
#include "backend/cuda/device/narrow.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 256;

// [Combine] [Add or SelectOutputs] [Norm] [Quantise]
struct ResidualNormArguments {
  Rows<Act> x;
  const StepTables::Output* selection;
  Rows<Act> update;  // added as it is, or the shared expert of a Combine
  Rows<Act> routed;
  Rows<float> weights;
  Rows<Act> shared_gate;
  Rows<Act> sum;
  NormView norm;
  Result normed;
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
  if (a.norm.weight.data == nullptr) return;
  const float scale = inverse_rms(a.norm, reduce_block<kThreads>(squares, Sum{}), a.x.width);
#pragma unroll
  for (int n = 0; n < kMostPieces; ++n) {
    const int column = (n * kThreads + threadIdx.x) * kPiece;
    if (column >= a.x.width) break;
    a.normed.store(row, column,
                   normalised(Piece(kept[n]), scale, a.norm, piece_of(a.norm.weight, column)));
  }
}

// [SwiGlu] [Quantise]
struct PointwiseArguments {
  Rows<Act> gate;
  Rows<Act> x;
  Result out;
  int rows;
};

__global__ void pointwise_kernel(const __grid_constant__ PointwiseArguments a) {
  const int pieces = a.x.width / kPiece;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int row = index / pieces;
  const int column = index % pieces * kPiece;
  await_previous();
  if (row >= a.rows) return;
  Piece x(a.x[row] + column);
  if (a.gate) {
    const Piece gate(a.gate[row] + column);
    x = Piece::of([&](int i) { return silu(gate[i]) * x[i]; });
  }
  a.out.store(row, column, x);
}

struct TransposeArguments {
  Rows<float> from;
  int rows;
  Rows<float> to;
};

// The grid is (rows, columns). Rows that only pad get zeros.
__global__ void transpose_kernel(TransposeArguments a) {
  const int row = blockIdx.x * kThreads + threadIdx.x;
  await_previous();
  if (row < a.to.stride) a.to[blockIdx.y][row] = row < a.rows ? a.from[row][blockIdx.y] : 0;
}

void start_pointwise(const Call& call, ValueId gate, ValueId x, ValueId out) {
  const PointwiseArguments a{call.value(gate), call.value(x), Result::of(call, out),
                             call.shape.rows()};
  call.start(pointwise_kernel, ceil_div(a.rows * (a.x.width / kPiece), kThreads), kThreads, 0, a);
}

}  // namespace

void residual_norm(const Call& call) {
  ResidualNormArguments a{};
  int rows = call.shape.rows();
  if (const auto* norm = call.launch.find<op::Norm>()) {
    a.x = call.value(norm->x);
    a.norm = call.norm(norm->norm);
    a.normed = Result::of(call, norm->out);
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

void transpose_scales(const Call& call, Rows<float> from, int rows, float* to, int stride) {
  call.start(transpose_kernel, dim3(ceil_div(stride, kThreads), from.width), kThreads, 0,
             {from, rows, {to, stride}});
}

void swiglu(const Call& call) {
  const auto& op = call.op<op::SwiGlu>();
  start_pointwise(call, op.gate, op.up, op.out);
}

void quantise(const Call& call) {
  start_pointwise(call, kNoValue, call.op<op::Quantise>().x, kNoValue);
}

}  // namespace strait::cuda
