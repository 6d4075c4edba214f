// The whole GDN between its projections, for short sequences. A block takes one value head of one
// sequence after another and keeps its state in registers, so the state is read once and written
// once.
#include "backend/cuda/device/gdn.cuh"
#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kSize = kCudaMaxDeltaSize;
constexpr int kThreads = 4 * kSize;
// Eight lanes share two rows of the state, each of which gives one value element.
constexpr int kRowLanes = 8;
constexpr int kQuads = kSize / 4 / kRowLanes;  // of floats in a lane's share of a row
constexpr int kMostTurns = 63;                 // sequences of a block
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
  int shares;  // of the sequences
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
STRAIT_DEVICE void prepare_channel(const Arguments& a, const Work& work, const Work& next, int head,
                                   Input* inputs) {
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
  if (const int back = threadIdx.x % 16;
      next.rows > 0 && back > 0 && a.conv.remembers(next.position, back))
    prefetch_line(a.conv.past(next.slot, next.position - back) + channel);
  for (int i = 0; i < work.replays; ++i)
    publish(inputs[i], pending(work.position - work.replays + i));
  await_previous();

  Act coming = a.conv.x[work.first_row][channel];
  for (int i = 0; i < work.rows; ++i) {
    const Act x = coming;
    if (i + 1 < work.rows) coming = a.conv.x[work.first_row + i + 1][channel];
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
STRAIT_DEVICE void prepare_gates(const Arguments& a, const Work& work, int head, float2 constants,
                                 Input* inputs) {
  const int index = threadIdx.x % kSize;
  const int row = index - work.replays;
  if (row >= work.rows) return;
  const auto pending = [&]() -> float2& {
    return reinterpret_cast<float2*>(
        a.pending_gates[work.slot])[(work.position + row) % a.ring * a.state.shape.value_heads +
                                    head];
  };
  const float2 gates = row < 0 ? pending() : a.gates.at(work.first_row + row, head, constants);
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

// A head's state on its way to the start of shared memory, where it waits while the registers are
// busy with the convolution, or with the sequence before.
class ArrivingState {
 public:
#ifdef STRAIT_HOPPER
  STRAIT_DEVICE ArrivingState() {
    if (threadIdx.x == 0) barrier().open(1);
    fence_for_engines();
  }
  STRAIT_DEVICE void start(const float* state, int bytes) {
    if (threadIdx.x != 0) return;
    barrier().arrive_expecting(bytes);
    copy_bulk(shared_address(shared_memory()), state, bytes, kReadOnce, barrier());
  }
  STRAIT_DEVICE void sync_block() {
    __syncthreads();
    barrier().await(arrived_++);
  }

 private:
  STRAIT_DEVICE static Barrier& barrier() {
    __shared__ Barrier one;
    return one;
  }

  int arrived_ = 0;
#else
  STRAIT_DEVICE void start(const float* state, int bytes) {
    for (int i = 16 * threadIdx.x; i < bytes; i += 16 * kThreads)
      copy_async(shared_address(shared_memory()) + i, state + i / 4, true);
    commit_copies();
  }
  STRAIT_DEVICE void sync_block() {
    wait_for_copies<0>();
    __syncthreads();
  }
#endif
};

// A lane's share of a head's state.
template <bool kFullSize>
class State {
 public:
  STRAIT_DEVICE State(const op::DeltaShape& shape, bool fresh) : shape_(shape) {
    const auto* arrived = reinterpret_cast<const float4*>(shared_memory());
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i)
      at_[i] = holds(i) && !fresh ? arrived[index_of(i)] : float4{};
  }

  STRAIT_DEVICE void store(float* head) const {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) {
      if (!holds(i)) continue;
      // __stcs, which clang's headers lack.
      asm volatile("st.global.cs.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(head + 4 * index_of(i)),
                   "f"(at_[i].x), "f"(at_[i].y), "f"(at_[i].z), "f"(at_[i].w)
                   : "memory");
    }
  }

  STRAIT_DEVICE void take_in(const Input& input) {
    const float k_scale = inverse_length(input.squares[1]);
    const float decay = input.decay;
    const float recalled = times(input.qkv[1]) * k_scale * decay;
    const float mine = input.beta * (input.qkv[2][own_element()] - recalled) * k_scale;
    const float other = __shfl_xor_sync(kAllLanes, mine, kRowLanes / 2);
    const float deltas[] = {has_second() ? other : mine, has_second() ? mine : other};
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 key = quad_of(input.qkv[1], i);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float4& s = at_[2 * i + row];
        s = {s.x * decay + key.x * deltas[row], s.y * decay + key.y * deltas[row],
             s.z * decay + key.z * deltas[row], s.w * decay + key.w * deltas[row]};
      }
    }
  }

  // The product of the row of own_element() with a query or a key.
  STRAIT_DEVICE float times(const float (&vector)[kSize]) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 four = quad_of(vector, i);
      sums[0] += dot(at_[2 * i], four);
      sums[1] += dot(at_[2 * i + 1], four);
    }
    const float other = __shfl_xor_sync(kAllLanes, has_second() ? sums[0] : sums[1], kRowLanes / 2);
    return reduce_lanes<kRowLanes / 2>((has_second() ? sums[1] : sums[0]) + other, Sum{});
  }

  STRAIT_DEVICE static int own_element() { return threadIdx.x / (kRowLanes / 2); }

 private:
  STRAIT_DEVICE static bool has_second() { return own_element() % 2 == 1; }
  STRAIT_DEVICE static int element_of(int i) { return threadIdx.x / kRowLanes * 2 + i % 2; }
  STRAIT_DEVICE static int key_quad(int i) { return i * kRowLanes + threadIdx.x % kRowLanes; }
  STRAIT_DEVICE static float4 quad_of(const float (&vector)[kSize], int i) {
    return load_now(&vector[4 * key_quad(i)]);
  }
  STRAIT_DEVICE bool holds(int i) const {
    return kFullSize ||
           (element_of(i) < shape_.value_size && 4 * key_quad(i / 2) < shape_.key_size);
  }
  STRAIT_DEVICE int index_of(int i) const {
    return element_of(i) * ((kFullSize ? kSize : shape_.key_size) / 4) + key_quad(i / 2);
  }

  const op::DeltaShape& shape_;
  float4 at_[2 * kQuads];
};

STRAIT_DEVICE Work work_of(const StepTables& step, int sequence) {
  const StepTables::Member& s = step.sequences[sequence];
  return {s.slot, s.position, s.first_row, s.rows, s.rows - s.drafts, s.position - s.folded};
}

template <bool kFullSize>
__global__ void __launch_bounds__(kThreads, 2)
    gdn_step_kernel(const __grid_constant__ Arguments a) {
  __shared__ Input inputs[kMaxRows];
  __shared__ alignas(16) Act cores[kMaxShortRows][kSize];
  __shared__ Work works[kMostTurns + 1];
  // The output gate and its norm's weight go through shared memory, as registers are short.
  __shared__ uint4 gates[kMaxShortRows][OutputNorm::kLanes];
  __shared__ Piece weights[OutputNorm::kLanes];
  const op::DeltaShape& shape = a.state.shape;
  const int head = blockIdx.x % shape.value_heads;
  const int share = blockIdx.x / shape.value_heads;
  if (share >= a.shares) return hold_place();
  const int state_bytes = shape.value_size * shape.key_size * sizeof(float);
  const int out_row = threadIdx.x % kSize / OutputNorm::kLanes;
  const int out_piece = threadIdx.x % OutputNorm::kLanes;
  const int out_column = head * shape.value_size + out_piece * kPiece;
  const bool in_head = out_piece * kPiece < shape.value_size;

  ArrivingState arriving;
  if (const int sequence = share + threadIdx.x * a.shares; threadIdx.x <= kMostTurns) {
    Work& work = works[threadIdx.x];
    work.rows = 0;
    if (sequence < a.step.header->short_sequences) {
      work = work_of(a.step, sequence);
      for (int& slot : work.save_slots) slot = kNoSlot;
      for (const Save& save : a.step.saves_of(a.step.sequences[sequence]))
        work.save_slots[save.after - 1] = save.slot;
    }
  }
  __shared__ float2 constants;
  if (threadIdx.x == 2 * kSize) constants = a.gates.constants(head);
  if (threadIdx.x >= kThreads - OutputNorm::kLanes && in_head)
    weights[out_piece] = piece_of(a.output.norm.weight, out_piece * kPiece);
  __syncthreads();
  if (works[0].rows == 0) return await_previous();
  arriving.start(a.state.row(works[0].slot, head, 0), state_bytes);

#pragma unroll 1
  for (int turn = 0;; ++turn) {
    const Work& work = works[turn];
    const Work& next = works[turn + 1];
    const bool writes = in_head && out_row < work.rows;
    if (threadIdx.x < 3 * kSize) {
      prepare_channel(a, work, next, head, inputs);
    } else {
      await_previous();
      if (writes) {
        copy_async(shared_address(&gates[out_row][out_piece]),
                   a.output.gate[work.first_row + out_row] + out_column, true);
      }
      commit_copies();
      prepare_gates(a, work, head, constants, inputs);
      wait_for_copies<0>();
    }
    arriving.sync_block();

    State<kFullSize> state(shape, work.position == 0);
    if (next.rows > 0) {
      __syncthreads();
      arriving.start(a.state.row(next.slot, head, 0), state_bytes);
    }
#pragma unroll 1
    for (int row = -work.replays; row < work.rows; ++row) {
      const Input& input = inputs[work.replays + row];
      state.take_in(input);
      if (row < 0) continue;
      cores[row][state.own_element()] = state.times(input.qkv[0]) *
                                        inverse_length(input.squares[0]) *
                                        rsqrtf(static_cast<float>(shape.key_size));
      if (row + 1 == work.committed) state.store(a.state.row(work.slot, head, 0));
      if (work.save_slots[row] != kNoSlot) state.store(a.state.row(work.save_slots[row], head, 0));
    }
    const int row = work.first_row + out_row;
    const bool last = next.rows == 0;
    __syncthreads();

    if (threadIdx.x >= 3 * kSize) {
      const Piece core = writes ? Piece(&cores[out_row][out_piece * kPiece]) : Piece{};
      const Piece normed =
          a.output.apply(core, weights[out_piece], Piece(gates[out_row][out_piece]));
      if (writes) store(a.output.out, row, out_column, normed);
    }
    if (last) return;
  }
}

}  // namespace

void gdn_step(const Call& call) {
  const auto& delta = call.op<op::DeltaRule>();
  const int heads = delta.shape.value_heads;
  const int sequences = call.shape.short_sequences;
  const int turns =
      std::min(ceil_div(sequences, std::max(2 * call.gpu.multiprocessors / heads, 1)), kMostTurns);
  const int shares = ceil_div(sequences, turns);
  const bool full_size = delta.shape.key_size == kSize && delta.shape.value_size == kSize;
  call.start_on_half(full_size ? gdn_step_kernel<true> : gdn_step_kernel<false>, heads * shares,
                     kThreads, kSize * kSize * sizeof(float),
                     {call.step, Convolution::of(call), Gates::of(call), DeltaState::of(call),
                      call.value(delta.pending_qkv), call.value<float>(delta.pending_gates),
                      delta.ring, OutputNorm::of(call), shares});
}

}  // namespace strait::cuda
