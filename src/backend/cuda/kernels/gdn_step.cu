// The whole GDN between its projections, for short sequences. A block takes one value head of one
// sequence. The stored state S is only read: a step's rows join the pending ones, and the tensor
// cores add their updates to each part of S as it passes. S is written when the list is full, which
// nearly halves the traffic.
#include "backend/cuda/device/gdn.cuh"
#include "backend/cuda/device/tensor_cores.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kSize = kCudaMaxDeltaSize;
constexpr int kSteps = kSize / 16;
// A warp has 16 value elements, which are rows of S.
constexpr int kThreads = kSteps * kWarp;
// An MMA takes the keys and the queries of so many rows, and a lane gets the sums of one.
constexpr int kRowsAPass = 4;
static_assert(kPendingRows == 8 && kMaxShortRows == 2 * kRowsAPass);

struct Arguments {
  StepTables step;
  Convolution conv;
  Gates gates;
  DeltaState state;
  OutputNorm output;
  int blocks;
  bool early;  // see Call::may_let_next_start_early()
};

// The extra piece spreads the rows over the banks.
using Vector = Act[kSize + kPiece];

struct Memory {
  // Of each thread's two rows of S, four floats in every 16.
  float4 state[kSteps][2][kThreads];
  // The pending rows and then the new ones.
  Vector keys[kPendingRows + kMaxShortRows];
  Vector queries[kMaxShortRows];
  Vector values[kMaxShortRows];  // and then the results
  float decays[kPendingRows + kMaxShortRows];
  float betas[kMaxShortRows];
  Piece norm_weights[OutputNorm::kLanes];
};

STRAIT_DEVICE Memory& memory() { return *reinterpret_cast<Memory*>(shared_memory()); }

// An MMA gives a lane two columns of every 8. Keys and queries are kept in the order that makes
// those four floats in a row of S: of 16 elements, the even pairs and then the odd ones.
STRAIT_DEVICE int place_of_pair(int element) {
  return (element & -16) + element / 2 % 2 * 8 + element % 16 / 4 * 2;
}
STRAIT_DEVICE uint2& half_of_piece(Vector& vector, int first, int half) {
  return reinterpret_cast<uint2&>(vector[place_of_pair(first + 2 * half)]);
}

// Two channels of q, k or v, through the convolution.
class ChannelPair {
 public:
  STRAIT_DEVICE ChannelPair(const Arguments& a, const Sequence& sequence, int head)
      : conv_(a.conv), sequence_(sequence) {
    const op::DeltaShape& shape = a.state.shape;
    const int part = threadIdx.x / (kSize / 2);
    const int index = 2 * threadIdx.x % kSize;
    if (part > 2) return;
    column_ = part == 0   ? &memory().queries[0][place_of_pair(index)]
              : part == 1 ? &memory().keys[kPendingRows][place_of_pair(index)]
                          : &memory().values[0][index];
    const bool exists = index < (part == 2 ? shape.value_size : shape.key_size);
    rows_ = exists ? sequence.rows : 0;
#pragma unroll
    for (int row = 0; row < kMaxShortRows; ++row) {
      if (row >= rows_) staged(row) = 0;
    }
    if (!exists) return;
    channel_ = index + (part == 0   ? a.state.q_at(head)
                        : part == 1 ? a.state.k_at(head)
                                    : a.state.v_at(head));
    // Several value heads share a key head; the first keeps its history.
    keeps_ = part == 2 || shape.leads(head);
#pragma unroll
    for (int back = 1; back < kCudaMaxTaps; ++back)
      window_[back] = conv_.remembers(sequence.position, back) ? past(sequence.slot, -back) : 0;
    taps_ = conv_.taps_of_pair(channel_);
  }

  STRAIT_DEVICE void fetch() const {
#pragma unroll 1
    for (int row = 0; row < rows_; ++row)
      copy_word_async(shared_address(&staged(row)), conv_.x[sequence_.first_row + row] + channel_);
  }

  // Replaces what has been fetched with the results.
  STRAIT_DEVICE void convolve(std::span<const Save> saves) {
#pragma unroll 1
    for (int row = 0; row < rows_; ++row) {
      window_[0] = staged(row);
      float2 sums{};
#pragma unroll
      for (int back = kCudaMaxTaps - 1; back >= 0; --back) {
        sums.x += taps_[kCudaMaxTaps - 1 - back] * unpack(window_[back]).x;
        sums.y += taps_[2 * kCudaMaxTaps - 1 - back] * unpack(window_[back]).y;
        if (back > 0) window_[back] = window_[back - 1];
      }
      staged(row) = pack(silu(sums.x), silu(sums.y));
      if (!keeps_) continue;
      past(sequence_.slot, row) = window_[0];
      const int slot = slot_saved_after(saves, row + 1);
      if (slot == kNoSlot) continue;
#pragma unroll
      for (int back = 1; back < kCudaMaxTaps; ++back) {
        if (conv_.remembers(sequence_.position + row + 1, back))
          past(slot, row + 1 - back) = window_[back];
      }
    }
  }

 private:
  STRAIT_DEVICE uint32_t& staged(int row) const {
    return *reinterpret_cast<uint32_t*>(column_ + row * (kSize + kPiece));
  }
  STRAIT_DEVICE uint32_t& past(int slot, int row) const {
    return *reinterpret_cast<uint32_t*>(conv_.past(slot, sequence_.position + row) + channel_);
  }

  const Convolution& conv_;
  const Sequence& sequence_;
  Act* column_;
  int channel_;
  int rows_ = 0;
  bool keeps_;
  Piece taps_;
  uint32_t window_[kCudaMaxTaps];  // newest first
};

// The updates that make S the state after some of the new rows: decay S + deltas keys.
struct Updates {
  float decay;
  Fragment deltas[3];

  // Columns 16 step to 16 step + 15 of the warp's rows, as two MMAs leave them.
  STRAIT_DEVICE void apply(int step, float (&sums)[2][4]) const {
    const float4 upper = memory().state[step][0][threadIdx.x];
    const float4 lower = memory().state[step][1][threadIdx.x];
    const float stored[2][4] = {{upper.x, upper.y, lower.x, lower.y},
                                {upper.z, upper.w, lower.z, lower.w}};
    // A lane has the deltas of new rows quad_lane() and quad_lane() + 4 side by side.
    const int index = lane_id() % 8;
    const int row = lane_id() % 16 < 8 ? index : kPendingRows + index / 2 + index % 2 * kRowsAPass;
    const Fragment keys =
        load_blocks<true>(shared_address(&memory().keys[row][16 * step + lane_id() / 16 * 8]));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float added[4] = {};
#pragma unroll
      for (int plane = 2; plane >= 0; --plane)
        mma(added, deltas[plane], keys.at[2 * half], keys.at[2 * half + 1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[half][i] = stored[half][i] * decay + added[i];
    }
  }
};

// A warp's rows of a head's state.
class State {
 public:
  // Starts to bring the state and its pending rows to the chip.
  STRAIT_DEVICE State(const DeltaState& stored, const StepTables::Member& sequence, int head)
      : stored_(stored), sequence_(sequence), head_(head) {
    const int pending = sequence.position - sequence.folded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 2 * quad_lane() + i % 2;
      pending_[i] = row < pending && has_element(i / 2)
                        ? stored.pending_delta(sequence.slot, head, row)[element(i / 2)]
                        : 0;
    }
    const int row = threadIdx.x / 16;
    const int first = threadIdx.x % 16 * kPiece;
    uint4 key{};
    if (row < pending && first < stored.shape.key_size)
      key = *reinterpret_cast<const uint4*>(stored.pending_key(sequence.slot, head, row) + first);
    const float decay = static_cast<int>(threadIdx.x) < pending
                            ? stored.pending_decay(sequence.slot, head, threadIdx.x)
                            : 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* source = stored.row(sequence.slot, head, element(half)) + 4 * quad_lane();
      const int end = has_element(half) && sequence.position > 0 ? end_of_lane() : 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        copy_async(shared_address(&memory().state[step][half][threadIdx.x]), source + 16 * step,
                   16 * step < end);
      }
    }
    if (row >= kPendingRows) return;
    half_of_piece(memory().keys[row], first, 0) = {key.x, key.z};
    half_of_piece(memory().keys[row], first, 1) = {key.y, key.w};
    if (threadIdx.x < kPendingRows) memory().decays[threadIdx.x] = decay;
  }

  // Takes in the next rows from `first` on, and replaces their values with their results.
  STRAIT_DEVICE void take_in(int first) {
    // For each row its key and then its query, so that a lane gets the sums with both.
    const int index = lane_id() % 8;
    const Vector& vector = index % 2 == 0 ? memory().keys[kPendingRows + first + index / 2]
                                          : memory().queries[first + index / 2];
    const Updates updates = updates_after(first);
    float sums[4] = {};
    float grams[4] = {};
#pragma unroll 2
    for (int step = 0; step < kSteps; step += 2) {
      const Fragment x = load_blocks(shared_address(&vector[16 * step + lane_id() / 8 * 8]));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float state[2][4];
        updates.apply(step + i, state);
        Fragment planes[2];
#pragma unroll
        for (int n = 0; n < 4; ++n)
          split(state[n / 2][n % 2 * 2], state[n / 2][n % 2 * 2 + 1], planes, n);
#pragma unroll
        for (const Fragment& plane : planes) mma(sums, plane, x.at[2 * i], x.at[2 * i + 1]);
        mma(grams, {x.at[2 * i], 0, x.at[2 * i + 1], 0}, x.at[2 * i], x.at[2 * i + 1]);
      }
    }
    solve(first, sums, {grams[0], grams[1]});
  }

  // Writes the state after so many of the new rows.
  STRAIT_DEVICE void store(int rows, int slot) const {
    const Updates updates = updates_after(rows);
#pragma unroll 2
    for (int step = 0; step < kSteps; ++step) {
      float state[2][4];
      updates.apply(step, state);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!has_element(half) || 16 * step >= end_of_lane()) continue;
        // __stcs, which clang's headers lack.
        asm volatile("st.global.cs.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(
                         stored_.row(slot, head_, element(half)) + 16 * step + 4 * quad_lane()),
                     "f"(state[0][2 * half]), "f"(state[0][2 * half + 1]), "f"(state[1][2 * half]),
                     "f"(state[1][2 * half + 1])
                     : "memory");
      }
    }
  }

  // Adds the new rows that the stored state does not take in to its list.
  STRAIT_DEVICE void keep_pending() const {
    const int shift = sequence_.position - sequence_.folded_afterwards();
    const auto is_kept = [&](int row) { return row < sequence_.rows && row + shift >= 0; };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (const int row = quad_lane() + i % 2 * kRowsAPass; is_kept(row) && has_element(i / 2))
        stored_.pending_delta(sequence_.slot, head_, row + shift)[element(i / 2)] = fresh_[i];
    }
    const int row = kThreads / 16 - 1 - threadIdx.x / 16;
    const int first = threadIdx.x % 16 * kPiece;
    if (!is_kept(row) || first >= stored_.shape.key_size) return;
    const uint2 even = half_of_piece(memory().keys[kPendingRows + row], first, 0);
    const uint2 odd = half_of_piece(memory().keys[kPendingRows + row], first, 1);
    *reinterpret_cast<uint4*>(stored_.pending_key(sequence_.slot, head_, row + shift) + first) = {
        even.x, odd.x, even.y, odd.y};
    if (first == 0) {
      stored_.pending_decay(sequence_.slot, head_, row + shift) =
          memory().decays[kPendingRows + row];
    }
  }

 private:
  STRAIT_DEVICE static int element(int half) {
    return threadIdx.x / kWarp * 16 + quad() + 8 * half;
  }
  STRAIT_DEVICE bool has_element(int half) const {
    return element(half) < stored_.shape.value_size;
  }
  STRAIT_DEVICE int end_of_lane() const { return stored_.shape.key_size - 4 * quad_lane(); }

  STRAIT_DEVICE Updates updates_after(int rows) const {
    // Lane j gets the product of the decays from row j on.
    const int end = kPendingRows + rows;
    float product = lane_id() < end ? memory().decays[lane_id()] : 1;
#pragma unroll
    for (int distance = 1; distance < kPendingRows + kMaxShortRows; distance *= 2)
      product *= __shfl_down_sync(kAllLanes, product, distance);
    const auto left_of = [&](int row) {
      const float later = __shfl_sync(kAllLanes, product, row + 1);
      return row < end ? later : 0;
    };
    const float old_shares[] = {left_of(2 * quad_lane()), left_of(2 * quad_lane() + 1)};
    const float new_shares[] = {left_of(kPendingRows + quad_lane()),
                                left_of(kPendingRows + kRowsAPass + quad_lane())};
    Updates updates{__shfl_sync(kAllLanes, product, 0)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      split(pending_[2 * half] * old_shares[0], pending_[2 * half + 1] * old_shares[1],
            updates.deltas, half);
      split(fresh_[2 * half] * new_shares[0], fresh_[2 * half + 1] * new_shares[1], updates.deltas,
            2 + half);
    }
    return updates;
  }

  // Goes through a pass's rows in order. A lane has the state's products with its row's key and
  // query, which each row before changes. Quad i has the products of the pass's i-th vector with
  // those two.
  STRAIT_DEVICE void solve(int first, float (&sums)[4], float2 grams) {
    const int mine = quad_lane();
    const auto of_quad = [&](float gram, int i) {
      return __shfl_sync(kAllLanes, gram, 4 * i + mine);
    };
    const float k_scale = rsqrtf(of_quad(grams.x, 2 * mine) + kKeyEpsilon);
    const float q_scale = rsqrtf((of_quad(grams.y, 2 * mine + 1) + kKeyEpsilon) *
                                 static_cast<float>(stored_.shape.key_size));
    const float beta = memory().betas[first + mine] * k_scale;
    Act* values = memory().values[first + mine];
    const float wanted[] = {values[element(0)], values[element(1)]};
    float deltas[2] = {};
#pragma unroll 1
    for (int row = 0; row < min(sequence_.rows - first, kRowsAPass); ++row) {
      const float decay = mine >= row ? memory().decays[kPendingRows + first + row] : 1;
      const float2 with_key{of_quad(grams.x, 2 * row), of_quad(grams.y, 2 * row)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& recalled = sums[2 * half];
        float& result = sums[2 * half + 1];
        if (mine == row) deltas[half] = beta * (wanted[half] - recalled * decay * k_scale);
        const float delta = __shfl_sync(kAllLanes, deltas[half], row, 4);
        if (mine < row) continue;
        recalled = recalled * decay + with_key.x * delta;
        result = result * decay + with_key.y * delta;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      values[element(half)] = sums[2 * half + 1] * q_scale;
      if (first == 0) fresh_[2 * half] = deltas[half];
      if (first != 0) fresh_[2 * half + 1] = deltas[half];
    }
  }

  const DeltaState& stored_;
  const StepTables::Member& sequence_;
  int head_;
  // The deltas of the lane's two elements, over their key's length: of pending rows 2 quad_lane()
  // and the next, and of its new row in each pass.
  float pending_[4];
  float fresh_[4] = {};
};

__global__ void __launch_bounds__(kThreads, 3)
    gdn_step_kernel(const __grid_constant__ Arguments a) {
  if (a.early) let_next_start();
  if (blockIdx.x >= a.blocks) return hold_place();
  const op::DeltaShape& shape = a.state.shape;
  const int index = blockIdx.x / shape.value_heads;
  const int head = blockIdx.x % shape.value_heads;
  const StepTables::Member sequence = a.step.sequences[index];
  if (index >= a.step.header->short_sequences) return await_previous();
  const std::span<const Save> saves = a.step.saves_of(sequence);

  // The last threads have no channels. They take a row's gates each.
  const int gated_row = kThreads - 1 - threadIdx.x;
  const float2 constants = gated_row < kMaxShortRows ? a.gates.constants(head) : float2{};
  // Half a warp finishes a row.
  const int out_row = threadIdx.x / OutputNorm::kLanes;
  const int out_piece = threadIdx.x % OutputNorm::kLanes;
  const int out_column = head * shape.value_size + out_piece * kPiece;
  const bool in_head = out_piece * kPiece < shape.value_size;
  const bool writes = in_head && out_row < sequence.rows;
  if (gated_row < OutputNorm::kLanes) {
    memory().norm_weights[out_piece] =
        in_head ? piece_of(a.output.norm.weight, out_piece * kPiece) : Piece{};
  }
  ChannelPair channels(a, sequence, head);
  State state(a.state, sequence, head);

  await_previous();
  channels.fetch();
  uint4 output_gate{};
  if (writes) {
    output_gate =
        *reinterpret_cast<const uint4*>(a.output.gate[sequence.first_row + out_row] + out_column);
  }
  if (gated_row < kMaxShortRows) {
    const float2 gates = gated_row < sequence.rows
                             ? a.gates.at(sequence.first_row + gated_row, head, constants)
                             : float2{};
    memory().decays[kPendingRows + gated_row] = expf(gates.x);
    memory().betas[gated_row] = gates.y;
  }
  commit_copies();
  wait_for_copies<0>();
  channels.convolve(saves);
  __syncthreads();

#pragma unroll 1
  for (int first = 0; first < sequence.rows; first += kRowsAPass) state.take_in(first);
  __syncthreads();
  if (2 * warp_id() < sequence.rows) {
    const Piece core = writes ? Piece(&memory().values[out_row][out_piece * kPiece]) : Piece{};
    const Piece normed = a.output.apply(core, memory().norm_weights[out_piece], Piece(output_gate));
    if (writes) store(a.output.out, sequence.first_row + out_row, out_column, normed);
  }
  state.keep_pending();
  const int folded_rows = sequence.folded_afterwards() - sequence.position;
#pragma unroll 1
  for (int i = folded_rows > 0 ? -1 : 0; i < sequence.saves; ++i) {
    const Save save = i < 0 ? Save{folded_rows, sequence.slot} : saves[i];
    state.store(save.after, save.slot);
  }
}

}  // namespace

void gdn_step(const Call& call) {
  const DeltaState state = DeltaState::of(call);
  const int blocks = state.shape.value_heads * call.shape.short_sequences;
  call.start_on_half(gdn_step_kernel, blocks, kThreads, sizeof(Memory),
                     {call.step, Convolution::of(call), Gates::of(call), state,
                      OutputNorm::of(call), blocks, call.may_let_next_start_early()});
}

}  // namespace strait::cuda
