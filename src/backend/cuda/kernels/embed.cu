// Looks up each row's token, and notes it in the history. The host has looked up its n-grams. For a
// draft head, it looks up the token after each row and pairs that with the row's state.
#include "backend/cuda/device/weight_layouts.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  const StepTables::Row* rows;
  WeightView table;
  Rows<int32_t> history;
  Rows<Act> out;
};

template <class T, int kPlanes>
STRAIT_DEVICE void copy_row(FloatLayout<T, kPlanes>, const WeightView& table, int token, Act* out) {
  for (int i = threadIdx.x * kPiece; i < table.columns; i += kThreads * kPiece) {
    piece_of(table, int64_t{token} * table.columns + i).store(out + i);
  }
}

STRAIT_DEVICE void copy_row(Fp8Layout, const WeightView& table, int token, Act* out) {
  const Fp8Rows rows{table.padded_rows, table.columns};
  for (int i = threadIdx.x; i < table.columns; i += kThreads) {
    out[i] =
        fp8_to_float(static_cast<uint8_t>(table.data[rows.code_at(token, i)])) *
        *reinterpret_cast<const float*>(table.data + rows.scale_at(token, i / Fp8Rows::kBlock));
  }
}

template <Format kFormat>
STRAIT_DEVICE void copy_row(BrickLayout<kFormat> layout, const WeightView& table, int token,
                            Act* out) {
  for (int chunk = threadIdx.x / kWarp; chunk * layout.kColumns < table.columns;
       chunk += kThreads / kWarp) {
    if (quad() != token % Bricks::kRows) return;
    const BrickShare<kFormat> share(layout.brick(table, token, chunk));
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      const int column = chunk * layout.kColumns + 8 * pair + 2 * quad_lane();
      if (column < table.columns) *reinterpret_cast<uint32_t*>(out + column) = share.weights(pair);
    }
  }
}

__global__ void embed_kernel(const __grid_constant__ Arguments a) {
  await_previous();
  const StepTables::Row row = a.rows[blockIdx.x];
  if (threadIdx.x == 0 && row.page >= 0)
    a.history[row.page][row.position % kPageTokens] = row.token;
  with_layout(a.table,
              [&](auto layout) { copy_row(layout, a.table, row.token, a.out[blockIdx.x]); });
}

struct NgramArguments {
  const StepTables::Header* header;
  int64_t columns_before;  // in the results of earlier ops
  Rows<Act> out;
};

// One block a row. Its first piece crosses the bus while the kernel before still runs.
__global__ void ngram_kernel(const __grid_constant__ NgramArguments a) {
  const int rows = a.header->rows;
  const auto* source = reinterpret_cast<const Act*>(a.header->ngram_rows) +
                       a.columns_before * rows + int64_t{blockIdx.x} * a.out.width;
  const auto load = [&](int column) {
    return blockIdx.x < rows && column < a.out.width
               ? *reinterpret_cast<const uint4*>(source + column)
               : uint4{};
  };
  uint4 bits = load(threadIdx.x * kPiece);
  await_previous();
  for (int column = threadIdx.x * kPiece; column < a.out.width;
       bits = load(column += blockDim.x * kPiece)) {
    *reinterpret_cast<uint4*>(a.out[blockIdx.x] + column) = bits;
  }
}

// [Norm] EmbedNext Norm Norm (Concatenate or Split)
struct PairArguments {
  StepTables step;
  WeightView table;
  NormView of_token;
  Rows<Act> token;
  Rows<Act> x;
  NormView of_trunk;  // comes first, if there is one
  NormView of_state;
  Rows<Act> state[kCudaMaxStreams];  // in equal parts
};

// from(column) and to(column) give addresses, which may be the same.
template <class From, class To>
STRAIT_DEVICE void normalise_row(const NormView& norm, From from, To to) {
  const int width = norm.weight.columns;
  float squares = 0;
  for (int i = threadIdx.x * kPiece; i < width; i += kThreads * kPiece) {
    squares += Piece(from(i)).sum_of_squares();
  }
  const float scale = inverse_rms(norm, reduce_block<kThreads>(squares, Sum{}), width);
  for (int i = threadIdx.x * kPiece; i < width; i += kThreads * kPiece) {
    normalised(Piece(from(i)), scale, norm, piece_of(norm.weight, i)).store(to(i));
  }
}

STRAIT_DEVICE int token_after(const StepTables& step, int index) {
  const StepTables::Row row = step.rows[index];
  if (row.page < 0) return 0;
  const Sequence& sequence = step.sequences[row.sequence];
  return sequence.token_after(
      index - sequence.first_row, [&](int i) { return step.rows[sequence.first_row + i].token; },
      [&](int i) { return step.outputs[sequence.output_of(i)].token; });
}

// The grid is (rows, 2): the token, and the state. The kernel before writes to the step's tables.
__global__ void __launch_bounds__(kThreads) pair_kernel(const __grid_constant__ PairArguments a) {
  await_previous();
  const int row = blockIdx.x;
  if (blockIdx.y == 0) {
    const int token = token_after(a.step, row);
    with_layout(a.table, [&](auto layout) { copy_row(layout, a.table, token, a.token[row]); });
    __syncthreads();
    const auto place = [&](int column) { return a.token[row] + column; };
    return normalise_row(a.of_token, place, place);
  }
  const int width = a.state[0].width;
  const auto x = [&](int column) { return a.x[row] + column; };
  const auto state = [&](int column) { return a.state[column / width][row] + column % width; };
  if (a.of_trunk.weight.data == nullptr) return normalise_row(a.of_state, x, state);
  normalise_row(a.of_trunk, x, state);
  normalise_row(a.of_state, state, state);
}

}  // namespace

void pair_rows(const Call& call) {
  const int lead = std::holds_alternative<op::Norm>(call.launch.ops.front()) ? 1 : 0;
  const auto& of_token = call.op<op::Norm>(lead);
  const auto& of_state = call.op<op::Norm>(lead + 1);
  PairArguments a{.step = call.step,
                  .table = call.weight(call.op<op::EmbedNext>().table),
                  .of_token = call.norm(of_token.norm),
                  .token = call.value(of_token.out),
                  .x = call.value(lead > 0 ? call.op<op::Norm>().x : of_state.x),
                  .of_trunk = lead > 0 ? call.norm(call.op<op::Norm>().norm) : NormView{},
                  .of_state = call.norm(of_state.norm)};
  if (const auto* split = call.launch.find<op::Split>()) {
    for (size_t i = 0; i < split->parts.size(); ++i) a.state[i] = call.value(split->parts[i]);
  } else {
    a.token = call.value(call.op<op::Concatenate>().out);
    a.state[0] = {a.token.data + a.x.width, a.token.stride, a.x.width};
  }
  call.start(pair_kernel, dim3(call.shape.rows(), 2), kThreads, 0, a);
}

void embed(const Call& call) {
  const auto& op = call.op<op::Embed>();
  call.start(
      embed_kernel, call.shape.rows(), kThreads, 0,
      {call.step.rows, call.weight(op.table), call.value<int32_t>(op.history), call.value(op.out)});
}

void embed_ngrams(const Call& call) {
  int64_t columns_before = 0;
  for (const Launch* earlier = call.program.launches.data(); earlier != &call.launch; ++earlier) {
    if (const auto* ngrams = earlier->find<op::EmbedNgrams>())
      columns_before += call.value(ngrams->out).width;
  }
  call.start(ngram_kernel, call.shape.rows(), 2 * kThreads, 0,
             {call.step.header, columns_before, call.value(call.op<op::EmbedNgrams>().out)});
}

}  // namespace strait::cuda
