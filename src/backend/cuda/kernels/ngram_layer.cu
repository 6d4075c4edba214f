// What brings an n-gram embedding into the residual streams. Few layers have one.
#include "backend/cuda/device/history.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 128;

struct GateArguments {
  Rows<Act> key;
  Rows<Act> query;
  Rows<Act> value;
  Rows<Act> out;
};

// The grid is (rows, streams).
__global__ void __launch_bounds__(kThreads) gate_kernel(const __grid_constant__ GateArguments a) {
  const int row = blockIdx.x;
  const int width = a.value.width;
  const int first = blockIdx.y * width;
  await_previous();
  float match = 0;
  for (int column = threadIdx.x * kPiece; column < width; column += kThreads * kPiece) {
    const Piece key(a.key[row] + first + column);
    const Piece query(a.query[row] + first + column);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) match += key[i] * query[i];
  }
  match = reduce_block<kThreads>(match, Sum{}) * rsqrtf(static_cast<float>(width));
  const float gate = sigmoid(match == 0 ? 0 : copysignf(sqrtf(max(fabsf(match), 1e-6F)), match));
  for (int column = threadIdx.x * kPiece; column < width; column += kThreads * kPiece) {
    const Piece value(a.value[row] + column);
    Piece::of([&](int i) { return gate * value[i]; }).store(a.out[row] + first + column);
  }
}

// Convolve Add Add
struct ConvolveArguments {
  StepTables step;
  History history;
  WeightView weight;
  int taps;
  int dilation;
  Rows<Act> bypass;
  Rows<Act> residual;
  Rows<Act> out;
};

// The grid is (rows, blocks of pieces). A sequence's first row stands in for all that read the
// ring.
__global__ void __launch_bounds__(kThreads)
    convolve_kernel(const __grid_constant__ ConvolveArguments a) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kPiece;
  const StepTables::Row own = a.step.rows[blockIdx.x];
  const Sequence sequence = a.step.sequences[own.sequence];
  const int index = own.position - sequence.position;
  const bool idle =
      own.page < 0 || column >= a.out.width || (index > 0 && index < a.history.span());
  if (idle) return await_previous();
  Piece taps[kCudaMaxTaps];  // newest first
#pragma unroll
  for (int back = 0; back < kCudaMaxTaps; ++back) {
    taps[back] = Piece::of([&](int i) {
      return back < a.taps ? element(a.weight, (column + i + 1) * a.taps - 1 - back) : 0;
    });
  }
  await_previous();
  const int count = index > 0 ? 1 : min(max(a.history.span(), 1), sequence.rows);
  for (int n = 0; n < count; ++n) {
    Piece sum{};
#pragma unroll
    for (int back = kCudaMaxTaps - 1; back >= 0; --back) {
      const Piece x(a.history.at(
          sequence, back < a.taps ? own.position + n - back * a.dilation : -1, column));
      sum = Piece::of([&](int i) { return sum[i] + taps[back][i] * x[i]; });
    }
    const int row = blockIdx.x + n;
    const Piece bypass(a.bypass[row] + column);
    const Piece residual(a.residual[row] + column);
    Piece::of([&](int i) {
      return residual[i] + rounded(bypass[i] + rounded(silu(sum[i])));
    }).store(a.out[row] + column);
  }
  if (index == 0) a.history.remember(a.step, sequence, column);
}

}  // namespace

void gate_streams(const Call& call) {
  const auto& op = call.op<op::GateStreams>();
  const GateArguments a{call.value(op.key), call.value(op.query), call.value(op.value),
                        call.value(op.out)};
  call.start(gate_kernel, dim3(call.shape.rows(), a.out.width / a.value.width), kThreads, 0, a);
}

void convolve_add(const Call& call) {
  const auto& conv = call.op<op::Convolve>();
  const auto& add = call.op<op::Add>(1);
  const ConvolveArguments a{call.step,
                            {call.value(conv.x), call.value(conv.history), conv.ring},
                            call.weight(conv.weight),
                            conv.taps,
                            conv.dilation,
                            call.value(call.op<op::Add>().residual),
                            call.value(add.residual),
                            call.value(add.out)};
  call.start(convolve_kernel, dim3(call.shape.rows(), ceil_div(a.out.width, kThreads * kPiece)),
             kThreads, 0, a);
}

}  // namespace strait::cuda
