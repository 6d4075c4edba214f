// Puts a product's input in the order of its matrix's columns.
#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  Rows<Act> x;
  Rows<int32_t> experts;
  Rows<const int32_t> orders;
  Rows<Act> out;
  const StepTables::Header* header;
};

// The grid is (rows, pieces of a row).
__global__ void gather_kernel(const __grid_constant__ Arguments a) {
  const int row = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kPiece;
  const int choice = column / a.orders.width;
  const int first = choice * a.orders.width;
  await_previous();
  // Rows that only pad a graph have no experts.
  if (row >= a.header->rows || column >= a.out.width) return;
  const int32_t* order = a.orders[a.experts ? a.experts[row][choice] : 0] + column - first;
  const Act* x = a.x[row] + first % a.x.width;
  Piece::of([&](int i) { return static_cast<float>(x[order[i]]); }).store(a.out[row] + column);
}

}  // namespace

void gather(const Call& call) {
  const auto& op = call.op<op::Gather>();
  const WeightView order = call.weight(op.order);
  const Arguments a{call.value(op.x),
                    call.value<int32_t>(op.experts),
                    {reinterpret_cast<const int32_t*>(order.data), order.columns, order.columns},
                    call.value(op.out),
                    call.step.header};
  const dim3 grid(call.rows(op.out), ceil_div(a.out.width, kThreads * kPiece));
  call.start(gather_kernel, grid, kThreads, 0, a);
}

}  // namespace strait::cuda
