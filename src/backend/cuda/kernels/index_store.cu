// Rotates the indexer's queries, and puts the pooled key of each block that a step ends in its
// page.
#include "backend/cuda/device/history.cuh"
#include "backend/cuda/device/rotary.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kWarps = 5;

struct Arguments {
  StepTables step;
  Rows<Act> q;
  Rotation of_q;
  Rows<Act> q_out;
  History keys;
  int block;
  Rotation of_key;
  Rows<Act> cache;
};

// A warp takes one head of a row's query, or its key. A block of tokens is pooled by its first row
// in the step, so only a sequence's first row reads the ring.
__global__ void __launch_bounds__(kWarps* kWarp) index_kernel(const __grid_constant__ Arguments a) {
  __shared__ Rotation::Turns turns[kWarps];
  __shared__ Rotation::Head heads[kWarps];
  const int warp = warp_id();
  const int size = a.of_q.size;
  const int head = blockIdx.y * kWarps + warp;
  const bool is_key = head * size == a.q.width;
  const StepTables::Row row = a.step.rows[blockIdx.x];
  if (row.page < 0 || head * size > a.q.width) return await_previous();
  const Sequence sequence = a.step.sequences[row.sequence];
  const int start = row.position - row.position % a.block;
  const Rotation& rotation = is_key ? a.of_key : a.of_q;
  for (int pair = lane_id(); pair < rotation.pairs(); pair += kWarp) {
    turns[warp][pair] = rotation.turn(is_key ? start : row.position, pair);
  }
  const Piece weight = rotation.weight();
  const int first = lane_id() * kPiece;
  const bool holds = first < size;
  await_previous();

  if (!is_key) {
    const Piece x = holds ? Piece(a.q[blockIdx.x] + head * size + first) : Piece{};
    const Piece turned = rotation.apply(x, weight, turns[warp], heads[warp]);
    if (holds) turned.store(a.q_out[blockIdx.x] + head * size + first);
    return;
  }
  const bool opens = row.position == sequence.position;
  if ((opens || row.position == start) && start + a.block <= sequence.position + sequence.rows) {
    Piece sum{};
#pragma unroll 4
    for (int position = start; holds && position < start + a.block; ++position) {
      const Piece key(a.keys.at(sequence, position, first));
      sum = Piece::of([&](int i) { return sum[i] + key[i]; });
    }
    const Piece mean = Piece::of([&](int i) { return rounded(sum[i] / a.block); });
    const Piece turned = rotation.apply(mean, weight, turns[warp], heads[warp]);
    if (holds) turned.store(a.cache[row.page] + start % kPageTokens / a.block * size + first);
  }
  if (opens && holds) a.keys.remember(a.step, sequence, first);
}

}  // namespace

void index_store(const Call& call) {
  // What only fills a draft head's cache has no queries.
  const bool queries = call.launch.find<op::Rotate>(1) != nullptr;
  const auto& q = call.op<op::Rotate>(0);
  const auto& pool = call.op<op::PoolKeys>();
  const Arguments a{call.step,
                    call.value(queries ? q.x : kNoValue),
                    Rotation::of(call, q),
                    call.value(q.out),
                    {call.value(pool.x), call.value(pool.history), pool.ring},
                    pool.block,
                    Rotation::of(call, call.op<op::Rotate>(queries ? 1 : 0)),
                    call.value(call.op<op::StoreBlockKeys>().cache)};
  const int heads = a.q.width / q.head_size;
  call.start(index_kernel, dim3(call.shape.rows(), ceil_div(heads + 1, kWarps)), kWarps * kWarp, 0,
             a);
}

}  // namespace strait::cuda
