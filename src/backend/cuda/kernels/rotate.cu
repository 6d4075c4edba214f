// Normalises and rotates queries and keys, and puts keys and values in their pages.
#include "backend/cuda/device/kv_pages.cuh"
#include "backend/cuda/device/narrow.cuh"
#include "backend/cuda/device/rotary.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kWarps = 10;

struct Arguments {
  const StepTables::Row* rows;
  Rows<Act> q;
  Rows<Act> k;
  Rows<Act> v;
  Rotation of_q;
  Rotation of_k;
  int heads;
  Rows<Act> q_out;
  KvPages cache;
  bool after_selection;  // whose kernels come between this one and its inputs
  bool early;  // Until its wait, dense attention reads only the tables and earlier steps' pages.
};

// A warp takes one head of one row, counting through the queries, the keys and the values.
__global__ void __launch_bounds__(kWarps* kWarp)
    rotate_kernel(const __grid_constant__ Arguments a) {
  __shared__ Rotation::Turns turns;
  __shared__ Rotation::Head heads[kWarps];
  if (a.early) let_next_start();
  const int size = a.cache.head_size;
  const StepTables::Row row = a.rows[blockIdx.x];
  if (threadIdx.x < a.of_q.pairs()) turns[threadIdx.x] = a.of_q.turn(row.position, threadIdx.x);
  const int head = blockIdx.y * kWarps + warp_id();
  const int key_head = head - a.heads;
  const int value_head = key_head - a.cache.heads;
  const Rotation& rotation = key_head < 0 ? a.of_q : a.of_k;
  const int first = lane_id() * kPiece;
  const Piece weight = rotation.weight();
  __syncthreads();
  if (row.page < 0 || value_head >= a.cache.heads) return await_previous();
  if (!a.after_selection) await_previous();

  const Act* source = key_head < 0     ? a.q[blockIdx.x] + head * size
                      : value_head < 0 ? a.k[blockIdx.x] + key_head * size
                                       : a.v[blockIdx.x] + value_head * size;
  Piece x = first < size ? Piece(source + first) : Piece{};
  if (value_head < 0) x = rotation.apply(x, weight, turns, heads[warp_id()]);
  if (a.after_selection) await_previous();
  if (first >= size) return;
  if (key_head < 0) return x.store(a.q_out[blockIdx.x] + head * size + first);
  std::byte* token =
      a.cache.keys(row.page, key_head) + row.position % kPageTokens * a.cache.token_bytes();
  if (!a.cache.fp8) return x.store(reinterpret_cast<Act*>(token) + first);
  const float scale = value_head < 0 ? a.cache.scales.key : a.cache.scales.value;
  *reinterpret_cast<uint2*>(token + first) =
      to_fp8(Piece::of([&](int i) { return rounded(x[i]) / scale; }));
}

}  // namespace

void rotate_store(const Call& call) {
  // What only fills a draft head's cache has no queries.
  const bool queries = call.launch.find<op::Rotate>(1) != nullptr;
  const auto& q = call.op<op::Rotate>(0);
  const auto& k = call.op<op::Rotate>(queries ? 1 : 0);
  const auto& store = call.op<op::StoreKv>();
  const int heads = queries ? call.value(q.x).width / q.head_size : 0;
  const int kv_heads = call.value(k.x).width / k.head_size;
  const bool after_selection = std::prev(&call.launch)->find<op::SelectBlocks>() != nullptr;
  call.start(rotate_kernel, dim3(call.shape.rows(), ceil_div(heads + 2 * kv_heads, kWarps)),
             kWarps * kWarp, 0,
             {call.step.rows, call.value(q.x), call.value(k.x), call.value(store.v),
              Rotation::of(call, q), Rotation::of(call, k), heads, call.value(q.out),
              KvPages::of(call, store.cache, kv_heads, k.head_size, store.scales), after_selection,
              queries && !after_selection});
}

}  // namespace strait::cuda
