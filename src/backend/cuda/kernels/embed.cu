// Looks up each row's token, and notes it in the history. The host has looked up its n-grams.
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

}  // namespace

void embed(const Call& call) {
  const auto& op = call.op<op::Embed>();
  call.start(
      embed_kernel, call.shape.rows(), kThreads, 0,
      {call.step.rows, call.weight(op.table), call.value<int32_t>(op.history), call.value(op.out)});
  int64_t columns = 0;
  for (int index = 0; const auto* ngrams = call.launch.find<op::EmbedNgrams>(index); ++index) {
    const Rows<Act> out = call.value(ngrams->out);
    call.start(ngram_kernel, call.shape.rows(), 2 * kThreads, 0, {call.step.header, columns, out});
    columns += out.width;
  }
}

}  // namespace strait::cuda
