// Kernels that pass once over their rows.
#include "backend/cuda/device/async_copy.cuh"
#include "backend/cuda/device/narrow.cuh"
#include "backend/cuda/device/streams.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 256;

// [Combine] [Add, Inject or SelectOutputs] [Norm] [Quantise]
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
  int width;  // of a stream
  int streams;
  bool injects;
  bool early;  // see Call::may_let_next_start_early()
  Injection injection;
};

STRAIT_DEVICE uint4 combined(const ResidualNormArguments& a, int row, int column) {
  Piece sum{};
  const auto add = [&](const Piece& part, float weight) {
    sum = Piece::of([&](int i) { return sum[i] + weight * part[i]; });
  };
  const uint4 shared = a.update ? *reinterpret_cast<const uint4*>(a.update[row] + column) : uint4{};
  const Act shared_gate = a.update ? *a.shared_gate[row] : Act{};
#pragma unroll 8
  for (int choice = 0; choice < a.weights.width; ++choice)
    add(Piece(a.routed[row] + choice * a.width + column), a.weights[row][choice]);
  add(Piece(shared), sigmoid(shared_gate));
  return sum.bits();
}

// A thread holds up to so many pieces of a stream.
template <bool kStreams, int kMostPieces>
__global__ void __launch_bounds__(kThreads)
    residual_norm_kernel(const __grid_constant__ ResidualNormArguments a) {
  if (a.early) let_next_start();
  const int row = blockIdx.x;
  const Act* x = a.x[a.selection != nullptr ? a.selection[row].row : row];
  const auto for_each_piece = [&](auto visit) {
#pragma unroll
    for (int n = 0; n < kMostPieces; ++n) {
      const int column = (n * kThreads + threadIdx.x) * kPiece;
      if (column < a.width) visit(n, column);
    }
  };
  const int first_stream = kStreams ? blockIdx.y : 0;
  if (a.norm.weight.data != nullptr && blockIdx.x < kWarp) {
    for_each_piece([&](int, int column) {
      prefetch_line(a.norm.weight.data +
                    (first_stream * a.width + column) * size_of(a.norm.weight.dtype));
    });
  }
  await_previous();
  uint4 updates[kMostPieces];
  for (int stream = first_stream; stream < (kStreams ? a.streams : 1); stream += gridDim.y) {
    const int first = stream * a.width;
    // All loads go before the first store, which they could not pass.
    uint4 kept[kMostPieces];
    uint4 weights[kMostPieces];
    const bool has_plain_weights =
        a.norm.weight.data != nullptr && a.norm.weight.dtype == DType::kBF16;
    for_each_piece([&](int n, int column) {
      kept[n] = a.x ? *reinterpret_cast<const uint4*>(x + first + column) : uint4{};
      if (a.update && !a.routed && stream == first_stream)
        updates[n] = *reinterpret_cast<const uint4*>(a.update[row] + column);
      if (has_plain_weights)
        weights[n] =
            __ldg(reinterpret_cast<const uint4*>(a.norm.weight.data) + (first + column) / kPiece);
    });
    if (a.routed && stream == first_stream)
      for_each_piece([&](int n, int column) { updates[n] = combined(a, row, column); });
    float squares = 0;
    for_each_piece([&](int n, int column) {
      if (a.routed || a.update) {
        const Piece update(updates[n]);
        const Piece residual(kept[n]);
        kept[n] = kStreams && a.injects
                      ? a.injection.apply(kept[n], update, row, stream)
                      : Piece::of([&](int i) { return residual[i] + update[i]; }).bits();
      }
      if (a.sum) *reinterpret_cast<uint4*>(a.sum[row] + first + column) = kept[n];
      squares += Piece(kept[n]).sum_of_squares();
    });
    if (a.norm.weight.data == nullptr) continue;
    const float scale = inverse_rms(a.norm, reduce_block<kThreads>(squares, Sum{}), a.width);
    for_each_piece([&](int n, int column) {
      const Piece weight =
          has_plain_weights ? Piece(weights[n]) : piece_of(a.norm.weight, first + column);
      store(a.normed, row, first + column, normalised(Piece(kept[n]), scale, a.norm, weight));
    });
  }
}

template <bool kStreams>
auto residual_norm_for(int width) {
  static_assert(kCudaMaxHidden == 4 * kThreads * kPiece);
  const int pieces = ceil_div(width, kThreads * kPiece);
  return pieces == 1   ? residual_norm_kernel<kStreams, 1>
         : pieces == 2 ? residual_norm_kernel<kStreams, 2>
         : pieces == 3 ? residual_norm_kernel<kStreams, 3>
                       : residual_norm_kernel<kStreams, 4>;
}

// [SwiGlu, Silu or MixStreams] [Quantise]
enum class Pointwise { kCopy, kSwiGlu, kSilu, kMix };

struct PointwiseArguments {
  Rows<Act> gate;
  Rows<Act> x;
  Result out;
  int rows;
  int width;  // of the result
  float factor;
};

template <Pointwise kKind>
__global__ void pointwise_kernel(const __grid_constant__ PointwiseArguments a) {
  const int pieces = a.width / kPiece;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int row = index / pieces;
  const int column = index % pieces * kPiece;
  await_previous();
  if (row >= a.rows) return;
  Piece result{};
  if constexpr (kKind == Pointwise::kMix) {
#pragma unroll 4
    for (int at = column; at < a.x.width; at += a.width) {
      const Piece x(a.x[row] + at);
      const Piece gate(a.gate[row] + at);
      result = Piece::of([&](int i) { return result[i] + x[i] * sigmoid(gate[i]) * a.factor; });
    }
  } else {
    const Piece x = result = Piece(a.x[row] + column);
    if constexpr (kKind == Pointwise::kSwiGlu) {
      const Piece gate(a.gate[row] + column);
      result = Piece::of([&](int i) { return silu(gate[i]) * x[i]; });
    } else if constexpr (kKind == Pointwise::kSilu) {
      result = Piece::of([&](int i) { return silu(x[i] * a.factor); });
    }
  }
  store(a.out, row, column, result);
}

template <Pointwise kKind>
void start_pointwise(const Call& call, ValueId gate, ValueId x, ValueId out, float factor = 1) {
  const PointwiseArguments a{call.value(gate),
                             call.value(x),
                             Result::of(call, out),
                             call.rows(x),
                             call.value(out != kNoValue ? out : x).width,
                             factor};
  call.start(pointwise_kernel<kKind>, ceil_div(a.rows * (a.width / kPiece), kThreads), kThreads, 0,
             a);
}

}  // namespace

void residual_norm(const Call& call) {
  ResidualNormArguments a{.streams = 1};
  int rows = call.shape.rows();
  if (const auto* norm = call.launch.find<op::Norm>()) {
    a.x = call.value(norm->x);
    a.norm = call.norm(norm->norm);
    a.streams = norm->streams;
    a.width = a.x.width / norm->streams;
    a.normed = Result::of(call, norm->out);
  }
  if (const auto* select = call.launch.find<op::SelectOutputs>()) {
    a.x = call.value(select->x);
    a.width = a.x.width / a.streams;
    a.selection = call.step.outputs;
    a.sum = call.value(select->out);
    rows = call.shape.outputs;
  }
  if (const auto* add = call.launch.find<op::Add>()) {
    a.x = call.value(add->residual);
    a.update = call.value(add->update);
    a.sum = call.value(add->out);
    a.width = a.x.width / a.streams;
  }
  if (const auto* inject = call.launch.find<op::Inject>()) {
    a.x = call.value(inject->streams);
    a.update = call.value(inject->update);
    a.sum = call.value(inject->out);
    a.injects = true;
    a.injection = Injection::of(call, *inject);
    a.streams = a.injection.streams;
    a.width = a.update.width;
  }
  if (const auto* combine = call.launch.find<op::Combine>()) {
    a.routed = call.value(combine->routed);
    a.weights = call.value<float>(combine->weights);
    a.update = call.value(combine->shared);
    a.shared_gate = call.value(combine->shared_gate);
  }
  // After a selection comes the head, whose launch may be left out.
  a.early = a.selection == nullptr && call.may_let_next_start_early();
  // Few rows leave multiprocessors free for their streams.
  const int shares = rows * a.streams <= call.gpu.multiprocessors ? a.streams : 1;
  call.start(a.injects || a.streams > 1 ? residual_norm_for<true>(a.width)
                                        : residual_norm_for<false>(a.width),
             dim3(rows, shares), kThreads, 0, a);
}

void swiglu(const Call& call) {
  const auto& op = call.op<op::SwiGlu>();
  start_pointwise<Pointwise::kSwiGlu>(call, op.gate, op.up, op.out);
}

void scaled_silu(const Call& call) {
  const auto& op = call.op<op::Silu>();
  start_pointwise<Pointwise::kSilu>(call, kNoValue, op.x, op.out, op.factor);
}

void mix_streams(const Call& call) {
  const auto& op = call.op<op::MixStreams>();
  const int streams = call.value(op.streams).width / call.value(op.out).width;
  start_pointwise<Pointwise::kMix>(call, op.gates, op.streams, op.out,
                                   1.0F / static_cast<float>(streams));
}

void quantise(const Call& call) {
  start_pointwise<Pointwise::kCopy>(call, kNoValue, call.op<op::Quantise>().x, kNoValue);
}

}  // namespace strait::cuda
