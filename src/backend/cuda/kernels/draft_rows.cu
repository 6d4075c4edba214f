// Moves rows about for a draft head, and writes the tables of its first pass.
#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 256;

STRAIT_DEVICE void copy_pieces(const Act* from, Act* to, int width) {
  for (int i = threadIdx.x * kPiece; i < width; i += kThreads * kPiece) {
    *reinterpret_cast<uint4*>(to + i) = *reinterpret_cast<const uint4*>(from + i);
  }
}

struct ConcatenateArguments {
  Rows<Act> parts[kCudaMaxStreams];
  Rows<Act> out;
};

// The grid is (rows, parts).
__global__ void concatenate_kernel(const __grid_constant__ ConcatenateArguments a) {
  const Rows<Act>& part = a.parts[blockIdx.y];
  await_previous();
  copy_pieces(part[blockIdx.x], a.out[blockIdx.x] + blockIdx.y * part.width, part.width);
}

struct SelectArguments {
  StepTables step;
  StepTables pass;
  const SlotProgress* progress;
  Rows<Act> x;
  Rows<Act> out;
};

// One block a row of the pass. The next kernel may start before these tables are written, so it
// must be one that reads none: a norm or a product.
__global__ void select_kernel(const __grid_constant__ SelectArguments a) {
  __shared__ int found;
  const int row = blockIdx.x;
  StepTables::Header header = *a.step.header;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < header.sequences; i += kThreads) {
    if (a.step.sequences[i].draft_row == row) found = i;
  }
  __syncthreads();
  const Sequence& sequence = a.step.sequences[found];
  await_previous();

  // A row that only fills a bucket repeats one of the first sequence.
  const int length = a.progress[sequence.slot].length;
  copy_pieces(a.x[sequence.first_row + length - 1 - sequence.position], a.out[row], a.x.width);
  if (threadIdx.x != 0) return;
  a.pass.outputs[row] = {row, kNoTarget, 0};
  if (row >= header.drafting) {
    a.pass.rows[row] = {0, 0, -1, 0};
    return;
  }
  a.pass.sequences[row] = {sequence.in_draft_pass(length), 0, 0};
  a.pass.rows[row] = {0, length - 1, a.step.pages[sequence.first_page + (length - 1) / kPageTokens],
                      row};
  if (row == 0) {
    header.rows = header.outputs = header.sequences = header.short_sequences = header.drafting;
    *a.pass.header = header;
  }
}

}  // namespace

void concatenate(const Call& call) {
  const auto& op = call.op<op::Concatenate>();
  ConcatenateArguments a{.out = call.value(op.out)};
  for (size_t i = 0; i < op.parts.size(); ++i) a.parts[i] = call.value(op.parts[i]);
  call.start(concatenate_kernel, dim3(call.shape.rows(), op.parts.size()), kThreads, 0, a);
}

void select_drafting(const Call& call) {
  const auto& op = call.op<op::SelectDrafting>();
  std::byte* tables = call.bytes(call.launch.scratch.front()).data;
  call.start(select_kernel, call.shape.rows(), kThreads, 0,
             {StepTables::at(tables, call.schedule.options.limits), call.step,
              reinterpret_cast<const SlotProgress*>(call.value<int32_t>(op.progress).data),
              call.value(op.x), call.value(op.out)});
}

}  // namespace strait::cuda
