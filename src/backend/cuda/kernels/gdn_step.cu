// The whole GDN between its projections, for short sequences. A block takes one value head of one
// sequence. The stored state S is mostly only read: a step's rows join the pending ones, and what
// those add to S is worked out from the products of keys and queries. S is written when the list is
// full, which nearly halves the traffic.
#include "backend/cuda/device/gdn.cuh"
#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kSize = kCudaMaxDeltaSize;
constexpr int kSteps = kSize / 16;
// A warp has 16 value elements, which are rows of S.
constexpr int kThreads = kSteps * kWarp;
static_assert(kPendingRows == 8 && kMaxShortRows == 8, "a quad has a row");

// The warps before it convolve q, k and v, and those after it see to the rows' ends.
constexpr int kGatesWarp = 3;

struct Arguments {
  CUtensorMap states;  // of all slots, if heads have the full size
  StepTables step;
  Convolution conv;
  Gates gates;
  DeltaState state;
  OutputNorm output;
  bool early;  // see Call::may_let_next_start_early()
};

// The padding spreads the rows over the banks.
using Vector = Act[kSize + 16];

struct Memory {
  std::byte state[kSize * sizeof(float) / kPanelRowBytes][kSize][kPanelRowBytes];  // as panels
  Vector pending_keys[kPendingRows];
  Vector keys[kMaxShortRows];
  Vector queries[kMaxShortRows];
  Vector values[kMaxShortRows];  // and then the results
  float decays[kMaxShortRows];
  float betas[kMaxShortRows];
  Barrier state_landed;
  // A copy of the argument, which after the wait would miss the constant cache.
  alignas(OutputNorm) std::byte output[sizeof(OutputNorm)];
};

STRAIT_DEVICE Memory& memory() { return *reinterpret_cast<Memory*>(shared_memory()); }
STRAIT_DEVICE OutputNorm& output_norm() { return reinterpret_cast<OutputNorm&>(memory().output); }

STRAIT_PORTABLE bool has_full_heads(const DeltaState& state) {
  return state.shape.key_size == kSize && state.shape.value_size == kSize;
}

// A lane's four channels of q, k or v, through the convolution.
class Channels {
 public:
  STRAIT_DEVICE Channels(const Arguments& a, const Sequence& sequence, int head, int part)
      : conv_(a.conv),
        rows_(sequence.rows),
        stride_(pinned(conv_.x.stride)),
        width_(pinned(conv_.x.width)),
        ring_(pinned(conv_.ring)),
        place_(sequence.position % ring_) {
    const op::DeltaShape& shape = a.state.shape;
    const int index = 4 * lane_id();
    exists_ = index < (part == 2 ? shape.value_size : shape.key_size);
    // Several value heads share a key head; the first keeps its history.
    keeps_ = exists_ && (part == 2 || shape.leads(head));
    channel_ = (exists_ ? index : 0) +
               (part == 2 ? a.state.v_at(head) : a.state.q_at(head) + part * shape.keys());
    staged_ = shared_address(&(part == 0   ? memory().queries
                               : part == 1 ? memory().keys
                                           : memory().values)[0][index]);
    x_ = conv_.x[sequence.first_row] + channel_;
    history_ = conv_.history[sequence.slot] + channel_;
#pragma unroll
    for (int back = 1; back < kCudaMaxTaps; ++back) {
      window_[back] = {};
      if (exists_ && conv_.remembers(sequence.position, back)) window_[back] = past(history_, back);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) taps_[i] = conv_.taps_of_pair(channel_ + 2 * i);
#pragma unroll
    for (int row = 1; row < kMaxShortRows; ++row) staged(row) = {};
  }

  STRAIT_DEVICE void fetch() const {
#pragma unroll 1
    for (int row = 0; row < rows_; ++row)
      copy_two_words_async(staged_ + row * sizeof(Vector), x_ + row * stride_, exists_);
    commit_copies();
  }

  // Replaces what has been fetched with the results.
  STRAIT_DEVICE void convolve(std::span<const Save> saves) {
#pragma unroll 1
    for (int row = 0; row < rows_; ++row) {
      window_[0] = staged(row);
      staged(row) = {mix([](uint2 four) { return four.x; }, taps_[0]),
                     mix([](uint2 four) { return four.y; }, taps_[1])};
      if (keeps_) past(history_, 0) = window_[0];
      if (keeps_ && !saves.empty()) save(slot_saved_after(saves, row + 1));
#pragma unroll
      for (int back = kCudaMaxTaps - 1; back > 0; --back) window_[back] = window_[back - 1];
      if (++place_ == ring_) place_ = 0;
    }
  }

 private:
  STRAIT_DEVICE uint2& staged(int row) const {
    return *pointer_to<uint2>(staged_ + row * sizeof(Vector));
  }
  STRAIT_DEVICE uint2& past(Act* history, int back) const {
    return *reinterpret_cast<uint2*>(history +
                                     (place_ - back + (back > place_ ? ring_ : 0)) * width_);
  }

  template <class PairOf>
  STRAIT_DEVICE uint32_t mix(PairOf pair_of, const Piece& taps) const {
    float2 sums{};
#pragma unroll
    for (int back = kCudaMaxTaps - 1; back >= 0; --back) {
      const float2 x = unpack(pair_of(window_[back]));
      sums.x += taps[kCudaMaxTaps - 1 - back] * x.x;
      sums.y += taps[2 * kCudaMaxTaps - 1 - back] * x.y;
    }
    return pack(silu(sums.x), silu(sums.y));
  }

  STRAIT_DEVICE void save(int slot) const {
    if (slot == kNoSlot) return;
#pragma unroll
    for (int back = 0; back < kCudaMaxTaps - 1; ++back)
      past(conv_.history[slot] + channel_, back) = window_[back];
  }

  const Convolution& conv_;
  int rows_;
  int stride_;
  int width_;
  int ring_;
  int place_;  // of the current row in the ring
  bool exists_;
  bool keeps_;
  int channel_;
  Shared staged_;
  const Act* x_;
  Act* history_;
  Piece taps_[2];
  uint2 window_[kCudaMaxTaps];  // newest first
};

// A warp's rows of a head's state. In the products with new rows, quad i has row i, and a lane has
// value elements 2 quad_lane() and the next of each eight.
class State {
 public:
  STRAIT_DEVICE State(const Arguments& a, const StepTables::Member& sequence, int head, int warp)
      : stored_(a.state),
        head_(head),
        first_element_(16 * warp),
        rows_(sequence.rows),
        query_factor_(pinned(static_cast<float>(a.state.shape.key_size))) {
    fetch(sequence, a.states);
    const DeltaState& stored = a.state;
    const int pending = sequence.position - sequence.folded;
    const int size = stored.shape.value_size;
    const float* deltas = stored.pending_delta(sequence.slot, head, 2 * quad_lane()) + element(0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pending_[i] = 0;
      if (2 * quad_lane() + i % 2 < pending && element(i / 2) < size)
        pending_[i] = deltas[i % 2 * size + i / 2 * 8];
    }
    decay_ = lane_id() < pending ? stored.pending_decay(sequence.slot, head, lane_id()) : 1;

    const int kept_as = quad() + sequence.position - sequence.folded_afterwards();
    if (quad() < rows_ && kept_as >= 0) {
      kept_ = stored.pending_delta(sequence.slot, head, kept_as) + first_element_ + 2 * quad_lane();
      kept_elements_ = size - first_element_;
    }
  }

  // Makes the state before the new rows `decay_` S + `pending_` keys'.
  STRAIT_DEVICE void decay_pending() {
#pragma unroll
    for (int distance = 1; distance < kPendingRows; distance *= 2)
      decay_ *= __shfl_down_sync(kAllLanes, decay_, distance);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float later = __shfl_sync(kAllLanes, decay_, 2 * quad_lane() + row + 1);
      pending_[row] *= later;
      pending_[2 + row] *= later;
    }
    decay_ = __shfl_sync(kAllLanes, decay_, 0);
  }

  // Replaces the new rows' values with their results. The products cut S and the pending deltas
  // to 11 bits, three more than the keys have; what is stored keeps all.
  STRAIT_DEVICE void take_in() {
    // Each has the sums of the quad's key and then those of its query.
    float with_state[2][2][4] = {};
    float with_pending[4] = {};
    float with_keys[4] = {};
    float with_queries[4] = {};
    if (by_engine_) memory().state_landed.await(0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto four_of = [&](const Vector(&rows)[8]) {
        return reinterpret_cast<const uint2&>(rows[quad()][column_of(step)]);
      };
      const uint2 key = four_of(memory().keys);
      const uint2 query = four_of(memory().queries);
      const uint2 pending = four_of(memory().pending_keys);
      const Fragment both{key.x, query.x, key.y, query.y};
      mma(with_pending, both, pending.x, pending.y);
      mma(with_keys, both, key.x, key.y);
      mma(with_queries, both, query.x, query.y);
      const auto floats = [](uint32_t k, uint32_t q) {
        return float4{unpack(k).x, unpack(q).x, unpack(k).y, unpack(q).y};
      };
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 state = *pointer_to<float4>(place_of(half, column_of(step)));
        mma_floats(with_state[half][0], floats(key.x, query.x), state.x, state.y);
        mma_floats(with_state[half][1], floats(key.y, query.y), state.z, state.w);
      }
    }
    float sums[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[half][i] = (with_state[half][0][i] + with_state[half][1][i]) * decay_;
      mma_floats(sums[half], {with_pending[0], with_pending[2], with_pending[1], with_pending[3]},
                 pending_[2 * half], pending_[2 * half + 1]);
    }
    solve(sums, with_keys,
          rsqrtf((with_row(with_queries, 1, quad()) + kKeyEpsilon) * query_factor_));
  }

  // Adds the deltas of the rows that the stored state does not take in to its list.
  STRAIT_DEVICE void keep_deltas() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half < kept_elements_) *reinterpret_cast<float2*>(kept_ + 8 * half) = fresh_[half];
    }
  }

  // Writes the state after so many of the new rows.
  STRAIT_DEVICE void store(int rows, int slot) const {
    float of_old = 1;
    float of_own = quad() < rows ? 1 : 0;
    for (int row = 0; row < rows; ++row) {
      of_old *= memory().decays[row];
      of_own *= row > quad() ? memory().decays[row] : 1;
    }
    Fragment deltas[3];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      split(pending_[2 * half] * of_old, pending_[2 * half + 1] * of_old, deltas, half);
      split(fresh_[half].x * of_own, fresh_[half].y * of_own, deltas, 2 + half);
#pragma unroll
      for (Fragment& plane : deltas) plane.at[2 + half] = transpose_block(plane.at[2 + half]);
    }
    const float decay = decay_ * of_old;
    const int size = stored_.shape.key_size;
    float* target = stored_.row(slot, head_, element(0)) + 2 * quad_lane();
    const Vector& key = (lane_id() % 16 < 8 ? memory().pending_keys : memory().keys)[lane_id() % 8];
#pragma unroll 2
    for (int step = 0; step < kSteps; ++step) {
      const Fragment keys = load_blocks<true>(shared_address(&key[16 * step + lane_id() / 16 * 8]));
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        float added[4] = {};
#pragma unroll
        for (int plane = 2; plane >= 0; --plane)
          mma(added, deltas[plane], keys.at[2 * eight], keys.at[2 * eight + 1]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float2 old =
              *pointer_to<float2>(place_of(half, 16 * step + 8 * eight + 2 * quad_lane()));
          if (element(half) >= stored_.shape.value_size || 16 * step + 8 * eight >= size) continue;
          // __stcs, which clang's headers lack.
          asm volatile("st.global.cs.v2.f32 [%0], {%1,%2};" ::"l"(target + 8 * half * size +
                                                                  16 * step + 8 * eight),
                       "f"(old.x * decay + added[2 * half]),
                       "f"(old.y * decay + added[2 * half + 1])
                       : "memory");
        }
      }
    }
  }

 private:
  // The copy engine has a queue of its own. In the threads' queue, each of the small loads of all
  // blocks on the multiprocessor would wait for a state.
  STRAIT_DEVICE void fetch(const Sequence& sequence, const CUtensorMap& states) {
#ifdef STRAIT_HOPPER
    by_engine_ = has_full_heads(stored_) && sequence.position > 0;
    if (by_engine_) {
      if (first_element_ == 16 * (kSteps - 1) && elect_lane()) {
        memory().state_landed.open(1);
        fence_for_engines();
        memory().state_landed.arrive_expecting(sizeof(Memory::state));
        copy_box(shared_address(memory().state), states,
                 sequence.slot * (stored_.slots.stride / kSize) + head_ * kSize, 0, kReadOnce,
                 memory().state_landed);
      }
      return;
    }
#endif
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* source = stored_.row(sequence.slot, head_, element(half));
      const bool exists = element(half) < stored_.shape.value_size && sequence.position > 0;
      const int end = exists ? stored_.shape.key_size : 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int column = column_of(step);
        copy_async(place_of(half, column), source + column, column < end);
      }
    }
    commit_copies();
  }

  // The rows of S that the lane loads.
  STRAIT_DEVICE int element(int half) const { return first_element_ + quad() + 8 * half; }

  // The first of the lane's four key elements in a step. In this order neither the state's loads
  // nor the keys' share a bank.
  STRAIT_DEVICE static int column_of(int step) {
    return 32 * (step / 2) + 8 * quad_lane() + 4 * (step % 2 ^ quad_lane() / 2);
  }

  STRAIT_DEVICE Shared place_of(int half, unsigned column) const {
    return shared_address(memory().state[column / 32][element(half)]) +
           (column % 32 * 4 ^ quad() * 16);
  }

  // Of products with eight vectors, that of the quad's key (0) or query (1) with one.
  STRAIT_DEVICE static float with_row(const float (&products)[4], int part, int row) {
    return __shfl_sync(kAllLanes, row % 2 == 0 ? products[2 * part] : products[2 * part + 1],
                       row / 2, 4);
  }

  // Goes through the rows in order. Each changes the state's products with the later ones.
  STRAIT_DEVICE void solve(float (&sums)[2][4], const float (&with_keys)[4], float query_scale) {
    const float key_scale = rsqrtf(with_row(with_keys, 0, quad()) + kKeyEpsilon);
    const float beta = memory().betas[quad()] * key_scale;
    const float of_recalled = memory().decays[quad()] * key_scale;
    auto* values =
        reinterpret_cast<uint32_t*>(&memory().values[quad()][first_element_]) + quad_lane();
    const float2 wanted[] = {unpack(values[0]), unpack(values[4])};
#pragma unroll 1
    for (int row = 0; row < rows_; ++row) {
      const float decay = memory().decays[row];
      const float2 with_key{with_row(with_keys, 0, row), with_row(with_keys, 1, row)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (quad() == row) {
          fresh_[half] = {beta * (wanted[half].x - sums[half][0] * of_recalled),
                          beta * (wanted[half].y - sums[half][1] * of_recalled)};
        }
        const float deltas[] = {__shfl_sync(kAllLanes, fresh_[half].x, 4 * row + quad_lane()),
                                __shfl_sync(kAllLanes, fresh_[half].y, 4 * row + quad_lane())};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float changed =
              sums[half][i] * decay + (i < 2 ? with_key.x : with_key.y) * deltas[i % 2];
          sums[half][i] = quad() >= row ? changed : sums[half][i];
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      values[4 * half] = pack(sums[half][2] * query_scale, sums[half][3] * query_scale);
  }

  const DeltaState& stored_;
  int head_;
  int first_element_;
  int rows_;
  float query_factor_;
  float decay_;
  // Deltas are kept over their key's length. These are of pending rows 2 quad_lane() and the next,
  // for each element()...
  float pending_[4];
  float2 fresh_[2] = {};  // ... and these of the quad's new row.
  float* kept_;
  int kept_elements_ = 0;
  bool by_engine_ = false;
};

// Half a warp takes a row's pending key, and later a new row's result and its key.
class RowEnds {
 public:
  STRAIT_DEVICE RowEnds(const Arguments& a, const StepTables::Member& sequence, int head)
      : row_(threadIdx.x / OutputNorm::kLanes % kMaxShortRows),
        first_(threadIdx.x % OutputNorm::kLanes * kPiece) {
    const DeltaState& state = a.state;
    const bool in_key = first_ < state.shape.key_size;
    copy_async(shared_address(&memory().pending_keys[row_][first_]),
               state.pending_key(sequence.slot, head, row_) + first_,
               in_key && row_ < sequence.position - sequence.folded);
    const bool in_value = first_ < state.shape.value_size;
    if (threadIdx.x == kThreads - 1) output_norm() = a.output;
    if (in_value && row_ < sequence.rows) factors_ = piece_of(a.output.norm.weight, first_);
    column_ = head * state.shape.value_size + first_;
    out_row_ = sequence.first_row + row_;
    if (row_ >= sequence.rows) return;
    if (in_value) gate_source_ = a.output.gate[out_row_] + column_;
    const int kept_as = row_ + sequence.position - sequence.folded_afterwards();
    if (!in_key || kept_as < 0) return;
    kept_key_ = state.pending_key(sequence.slot, head, kept_as) + first_;
    kept_decay_ = &state.pending_decay(sequence.slot, head, kept_as);
  }

  RowEnds() = default;

  STRAIT_DEVICE void take_gates(const OutputNorm& output) {
    if (gate_source_ != nullptr) factors_ = output.factors(factors_, Piece(gate_source_));
  }

  STRAIT_DEVICE void keep_key() const {
    if (kept_key_ == nullptr) return;
    *reinterpret_cast<uint4*>(kept_key_) =
        reinterpret_cast<const uint4&>(memory().keys[row_][first_]);
    if (first_ == 0) *kept_decay_ = memory().decays[row_];
  }

  STRAIT_DEVICE void write() const {
    const bool writes = gate_source_ != nullptr;
    if (!__any_sync(kAllLanes, writes)) return;
    const Piece core = writes ? Piece(&memory().values[row_][first_]) : Piece{};
    const OutputNorm output = output_norm();
    const Piece normed = output.apply(core, factors_);
    if (writes) store(output.out, out_row_, column_, normed);
  }

 private:
  int row_;
  int first_;
  int out_row_;
  int column_;
  const Act* gate_source_ = nullptr;
  Piece factors_{};  // the norm's weight, until the gates come
  Act* kept_key_ = nullptr;
  float* kept_decay_;
};

// Does each warp's own job, up to the inputs of the recurrence.
STRAIT_DEVICE void prepare_rows(const Arguments& a, const StepTables::Member& sequence, int head,
                                int warp, State& state, RowEnds& ends) {
  const auto await_input = [&] {
    state.decay_pending();
    await_previous();
  };
  if (warp < kGatesWarp) {
    Channels channels(a, sequence, head, warp);
    await_input();
    channels.fetch();
    wait_for_copies<0>();
    channels.convolve(a.step.saves_of(sequence));
  } else if (warp == kGatesWarp) {
    const float2 constants = a.gates.constants(head);
    const int row = sequence.first_row + min(lane_id(), sequence.rows - 1);
    const Act* raw[] = {a.gates.a[row] + head, a.gates.b[row] + head};
    asm volatile("" : "+l"(raw[0]), "+l"(raw[1]));
    await_input();
    const float2 gates = Gates::from(*raw[0], *raw[1], constants);
    if (lane_id() < kMaxShortRows) {
      memory().decays[lane_id()] = __expf(gates.x);
      memory().betas[lane_id()] = gates.y;
    }
  } else {
    ends = RowEnds(a, sequence, head);
    const OutputNorm output{.norm = {.offset = pinned(a.output.norm.offset)},
                            .by_sigmoid = pinned(a.output.by_sigmoid)};
    await_input();
    ends.take_gates(output);
  }
  commit_copies();
  wait_for_copies<0>();
}

// The grid is (value heads, sequences).
__global__ void __launch_bounds__(kThreads, 3)
    gdn_step_kernel(const __grid_constant__ Arguments a) {
  const int warp = warp_id();
  touch_arguments(a, warp + sizeof(a.states) / 64);
  const int head = blockIdx.x;
  const StepTables::Member sequence = a.step.sequences[blockIdx.y];
  const int sequences = a.step.header->short_sequences;
  if (a.early) let_next_start();
  if (blockIdx.y >= sequences) return await_previous();
  State state(a, sequence, head, warp);
  RowEnds ends;
  prepare_rows(a, sequence, head, warp, state, ends);
  __syncthreads();
  ends.keep_key();
  state.take_in();
  state.keep_deltas();
  __syncthreads();
  ends.write();
  const int folded_rows = sequence.folded_afterwards() - sequence.position;
#pragma unroll 1
  for (int i = folded_rows > 0 ? -1 : 0; i < sequence.saves; ++i) {
    const Save save = i < 0 ? Save{folded_rows, sequence.slot} : a.step.saves_of(sequence)[i];
    state.store(save.after, save.slot);
  }
}

}  // namespace

void gdn_step(const Call& call) {
  const DeltaState state = DeltaState::of(call);
  const WeightView rows{
      .data = reinterpret_cast<const std::byte*>(state.slots.data),
      .padded_rows = call.schedule.options.limits.slots * (state.slots.stride / kSize),
      .row_bytes = kSize * sizeof(float)};
  const CUtensorMap states = has_full_heads(state)
                                 ? map_matrix(call, rows, kSize, rows.row_bytes / kCudaChunkBytes)
                                 : CUtensorMap{};
  call.start_on_half(gdn_step_kernel, dim3(state.shape.value_heads, call.shape.short_sequences),
                     kThreads, sizeof(Memory),
                     {states, call.step, Convolution::of(call), Gates::of(call), state,
                      OutputNorm::of(call), call.may_let_next_start_early()},
                     /*idle_warps=*/0);
}

}  // namespace strait::cuda
