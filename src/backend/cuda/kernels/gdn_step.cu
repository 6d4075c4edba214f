// The whole GDN between its projections, for short sequences. A block takes one value head of one
// sequence and keeps its state in registers, so the state is read once and written once.
#include "backend/cuda/device/async_copy.cuh"
#include "backend/cuda/device/gdn.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kSize = kCudaMaxDeltaSize;
constexpr int kThreads = 4 * kSize;
constexpr int kQuads = kSize / 16;  // of floats in a lane's share of a state row
constexpr int kMaxRows = 2 * kMaxShortRows - 1;

struct Arguments {
  StepTables step;
  Convolution conv;
  Gates gates;
  DeltaState state;
  Rows<Act> pending_qkv;
  Rows<float> pending_gates;
  int ring;
  OutputNorm output;
};

// A row's input to the recurrence. The rows to replay come first.
struct alignas(16) Input {
  float qkv[3][kSize];
  float squares[2][kSize / kWarp];  // of q and k, by warp
  float decay;
  float beta;
};

// What the kernel needs of a sequence.
struct Work {
  int slot;
  int position;
  int first_row;
  int rows;
  int committed;
  int replays;
  int save_slots[kMaxShortRows];  // that also take the state after each row, or kNoSlot
};

// Each of the first three groups of 128 threads takes a channel of q, k or v.
STRAIT_DEVICE void prepare_channel(const Arguments& a, const Work& work, Input* inputs) {
  const int head = blockIdx.x;
  const int part = threadIdx.x / kSize;
  const int index = threadIdx.x % kSize;
  const op::DeltaShape& shape = a.state.shape;
  const bool active = index < (part == 2 ? shape.value_size : shape.key_size);
  const int channel = (active ? index : 0) + (part == 0   ? a.state.q_at(head)
                                              : part == 1 ? a.state.k_at(head)
                                                          : a.state.v_at(head));
  // Several value heads share a key head; the first keeps its history.
  const bool keeps = active && (part == 2 || shape.leads(head));
  const auto pending = [&](int position) -> Act& {
    return a.pending_qkv[work.slot][position % a.ring * shape.channels() + channel];
  };
  const auto publish = [&](Input& input, float value) {
    value = active ? value : 0;
    input.qkv[part][index] = value;
    if (part < 2) input.squares[part][index / kWarp] = reduce_lanes(value * value, Sum{});
  };

  float taps[kCudaMaxTaps];
  float window[kCudaMaxTaps];  // newest first
#pragma unroll
  for (int back = 0; back < kCudaMaxTaps; ++back) {
    taps[back] = a.conv.tap(channel, back);
    window[back] = back > 0 && a.conv.remembers(work.position, back)
                       ? static_cast<float>(a.conv.past(work.slot, work.position - back)[channel])
                       : 0;
  }
  for (int i = 0; i < work.replays; ++i)
    publish(inputs[i], pending(work.position - work.replays + i));
  await_previous();

  Act next = a.conv.x[work.first_row][channel];
  for (int i = 0; i < work.rows; ++i) {
    const Act x = next;
    if (i + 1 < work.rows) next = a.conv.x[work.first_row + i + 1][channel];
    window[0] = x;
    float sum = 0;
#pragma unroll
    for (int back = kCudaMaxTaps - 1; back >= 0; --back) sum += taps[back] * window[back];
#pragma unroll
    for (int back = kCudaMaxTaps - 1; back > 0; --back) window[back] = window[back - 1];
    const Act mixed = silu(sum);
    publish(inputs[work.replays + i], mixed);
    if (!keeps) continue;
    const int position = work.position + i;
    a.conv.past(work.slot, position)[channel] = x;
    if (i >= work.committed) pending(position) = mixed;
    if (work.save_slots[i] == kNoSlot) continue;
#pragma unroll
    for (int back = 1; back < kCudaMaxTaps; ++back) {
      if (a.conv.remembers(position + 1, back)) {
        a.conv.past(work.save_slots[i], position + 1 - back)[channel] = window[back];
      }
    }
  }
}

// The first threads of the last group take a row's gates each.
STRAIT_DEVICE void prepare_gates(const Arguments& a, const Work& work, float2 constants,
                                 Input* inputs) {
  const int index = threadIdx.x % kSize;
  const int row = index - work.replays;
  if (row >= work.rows) return;
  const auto pending = [&]() -> float2& {
    return reinterpret_cast<float2*>(
        a.pending_gates[work.slot])[(work.position + row) % a.ring * gridDim.x + blockIdx.x];
  };
  const float2 gates =
      row < 0 ? pending() : a.gates.at(work.first_row + row, blockIdx.x, constants);
  if (row >= work.committed) pending() = gates;
  inputs[index].decay = expf(gates.x);
  inputs[index].beta = gates.y;
}

STRAIT_DEVICE float dot(float4 a, float4 b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

STRAIT_DEVICE float inverse_length(const float (&squares)[4]) {
  return rsqrtf(squares[0] + squares[1] + squares[2] + squares[3] + kKeyEpsilon);
}

__global__ void __launch_bounds__(kThreads, 2)
    gdn_step_kernel(const __grid_constant__ Arguments a) {
  __shared__ Input inputs[kMaxRows];
  __shared__ alignas(16) Act cores[kMaxShortRows][kSize];
  __shared__ Work work;
  if (blockIdx.y >= a.step.header->short_sequences) return await_previous();
  if (threadIdx.x == 0) {
    const StepTables::Member& s = a.step.sequences[blockIdx.y];
    work = {s.slot, s.position, s.first_row, s.rows, s.rows - s.drafts, s.position - s.folded};
    for (int& slot : work.save_slots) slot = kNoSlot;
    for (const Save& save : a.step.saves_of(s)) work.save_slots[save.after - 1] = save.slot;
  }
  __syncthreads();

  // Four lanes share the row of the state that gives one value element.
  const int head = blockIdx.x;
  const int element = threadIdx.x / 4;
  const op::DeltaShape& shape = a.state.shape;
  const auto holds = [&](int i) {
    return element < shape.value_size && 16 * i + 4 * quad_lane() < shape.key_size;
  };
  const auto stored = [&](int slot) {
    return reinterpret_cast<float4*>(a.state.row(slot, head, element)) + quad_lane();
  };
  // It waits in shared memory while the registers are busy with the convolution.
  float4* arriving = reinterpret_cast<float4*>(shared_memory()) + threadIdx.x;
  const Shared target = opaque(shared_address(arriving));
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    CopyOnce{}(target + i * kThreads * sizeof(float4), stored(work.slot) + 4 * i,
               holds(i) && work.position > 0);
  }
  commit_copies();

  // The output gate and its norm's weight go through shared memory, as registers are short.
  __shared__ uint4 gates[kMaxShortRows][OutputNorm::kLanes];
  __shared__ Piece weights[OutputNorm::kLanes];
  const int out_row = threadIdx.x % kSize / OutputNorm::kLanes;
  const int out_piece = threadIdx.x % OutputNorm::kLanes;
  const int out_column = head * shape.value_size + out_piece * kPiece;
  const bool in_head = out_piece * kPiece < shape.value_size;
  const bool writes = in_head && out_row < work.rows;
  if (threadIdx.x < 3 * kSize) {
    prepare_channel(a, work, inputs);
  } else {
    if (out_row == 0 && in_head)
      weights[out_piece] = piece_of(a.output.norm.weight, out_piece * kPiece);
    const float2 constants = a.gates.constants(head);
    await_previous();
    if (writes) {
      copy_async(shared_address(&gates[out_row][out_piece]),
                 a.output.gate[work.first_row + out_row] + out_column, true);
    }
    commit_copies();
    prepare_gates(a, work, constants, inputs);
  }
  __syncthreads();

  wait_for_copies<0>();
  float4 state[kQuads];
#pragma unroll
  for (int i = 0; i < kQuads; ++i) state[i] = arriving[i * kThreads];
  const auto store_state = [&](int slot) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (holds(i)) stored(slot)[4 * i] = state[i];
    }
  };
  const float q_scale = rsqrtf(static_cast<float>(shape.key_size));
  for (int row = -work.replays; row < work.rows; ++row) {
    const Input& input = inputs[work.replays + row];
    const auto* q = reinterpret_cast<const float4*>(input.qkv[0]) + quad_lane();
    const auto* k = reinterpret_cast<const float4*>(input.qkv[1]) + quad_lane();
    const float decay = input.decay;
    const float k_scale = inverse_length(input.squares[1]);
    float recalled = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) recalled += dot(state[i], load_now(k + 4 * i));
    recalled = reduce_lanes<4>(recalled, Sum{}) * k_scale * decay;
    const float delta = input.beta * (input.qkv[2][element] - recalled) * k_scale;

    float out = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      float4& s = state[i];
      const float4 key = load_now(k + 4 * i);
      s = {s.x * decay + key.x * delta, s.y * decay + key.y * delta, s.z * decay + key.z * delta,
           s.w * decay + key.w * delta};
      out += dot(s, load_now(q + 4 * i));
    }
    if (row < 0) continue;
    if (row + 1 == work.committed) store_state(work.slot);
    if (work.save_slots[row] != kNoSlot) store_state(work.save_slots[row]);
    cores[row][element] = reduce_lanes<4>(out, Sum{}) * inverse_length(input.squares[0]) * q_scale;
  }
  __syncthreads();

  if (threadIdx.x >= kSize) return;
  const Piece core = writes ? Piece(&cores[out_row][out_piece * kPiece]) : Piece{};
  const Piece normed = a.output.apply(core, weights[out_piece], Piece(gates[out_row][out_piece]));
  if (writes) a.output.out.store(work.first_row + out_row, out_column, normed);
}

}  // namespace

void gdn_step(const Call& call) {
  const auto& delta = call.op<op::DeltaRule>();
  call.start(gdn_step_kernel, dim3(delta.shape.value_heads, call.shape.short_sequences), kThreads,
             kSize * kSize * sizeof(float),
             {call.step, Convolution::of(call), Gates::of(call), DeltaState::of(call),
              call.value(delta.pending_qkv), call.value<float>(delta.pending_gates), delta.ring,
              OutputNorm::of(call)});
}

}  // namespace strait::cuda
