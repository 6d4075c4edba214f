// The delta rule for long sequences, a chunk of 64 rows at a time on the tensor cores. With G the
// running sum of g in a chunk, D_ij = exp(G_i - G_j) for j <= i, and S the entering state:
//   T = (I + strictly_lower(diag(beta) K K' * D))^-1 diag(beta)      P = lower(Q K' * D)
//   delta = T (V - diag(exp G) K S)
//   out = diag(exp G) Q S + P delta
//   S = exp(G_last) S + K' diag(exp(G_last - G)) delta
// T and P need no state, so one kernel makes them for all chunks at once, and a second walks the
// chunks in order. Q and K enter the products as stored; their lengths join the f32 factors.
#include "backend/cuda/device/gdn.cuh"
#include "backend/cuda/device/tensor_cores.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

static_assert(kChunkRows == 64, "a chunk is one panel high");
constexpr int kKeyPanels = kCudaMaxDeltaSize / kPanelWidth;
constexpr int kKeyBytes = kKeyPanels * kPanelBytes;

// What a row is multiplied by, in the formulas' order.
struct alignas(16) Factors {
  float key;
  float query;
  float delta;
  float state;
};

struct Arguments {
  StepTables step;
  Rows<Act> qkv;
  Rows<float> gates;
  DeltaState state;
  Rows<Act> matrices;  // for each head, a row of T and a row of P
  Rows<float> factors;
  Rows<Act> out;
  int first_sequence;
  int stages;

  STRAIT_DEVICE Act* t_row(int row, int head) const {
    return matrices[row] + head * 2 * kChunkRows;
  }
  STRAIT_DEVICE Factors* factors_of(int row, int head) const {
    return reinterpret_cast<Factors*>(factors[row]) + head;
  }

  // Copies Q, and K after it.
  STRAIT_DEVICE void fetch_q_and_k(Shared target, StepTables::Chunk chunk, int head,
                                   int thread) const {
    const Act* q = qkv[chunk.first_row] + state.q_at(head);
    const int size = state.shape.key_size;
    const int stride = qkv.stride;
    const int keys = state.shape.keys();
    fetch_panels<kKeyPanels>(target, chunk.rows, size, thread, kWarpgroup,
                             [&](int i) { return q + i * stride; });
    fetch_panels<kKeyPanels>(target + kKeyBytes, chunk.rows, size, thread, kWarpgroup,
                             [&](int i) { return q + keys + i * stride; });
  }
};

// Once Q and K are used up, their memory takes the transposed triangle to invert.
using Triangle = float[kChunkRows][kChunkRows + 4];
static_assert(sizeof(Triangle) <= 2 * kKeyBytes);

struct PrepareMemory {
  std::byte q_and_k[2 * kKeyBytes];
  float running[kChunkRows];
  float beta[kChunkRows];
  float scales[2][kChunkRows];  // of q and k
};

// The grid is (value heads, chunks).
__global__ void __launch_bounds__(kWarpgroup, 3)
    prepare_kernel(const __grid_constant__ Arguments a) {
  auto& memory = *reinterpret_cast<PrepareMemory*>(shared_memory());
  const int head = blockIdx.x;
  const StepTables::Chunk chunk = a.step.chunks[blockIdx.y];
  const Shared q = shared_address(memory.q_and_k);
  const int warp = warp_id();
  await_previous();
  a.fetch_q_and_k(q, chunk, head, threadIdx.x);
  commit_copies();
  if (warp == 0) {
    float before = 0;
#pragma unroll
    for (int i = lane_id(); i < kChunkRows; i += kWarp) {
      const float* gates = a.gates[chunk.first_row + min(i, chunk.rows - 1)] + head;
      float sum = i < chunk.rows ? gates[0] : 0;
      memory.beta[i] = i < chunk.rows ? gates[gridDim.x] : 0;
      memory.running[i] = sum = sum_through_lane(sum) + before;
      before = __shfl_sync(kAllLanes, sum, kWarp - 1);
    }
  }
  wait_for_copies<0>();
  publish();

  Accumulator kk;
  Accumulator qk;
  run_products(
      [&] {
#pragma unroll
        for (int i = 0; i < kKeyPanels; ++i) {
          const Shared k = q + kKeyBytes + i * kPanelBytes;
          multiply_panels(kk, k, k);
          multiply_panels(qk, q + i * kPanelBytes, k);
        }
      },
      [&] {
        const int part = threadIdx.x / kChunkRows;
        const int row = threadIdx.x % kChunkRows;
        float squares = kKeyEpsilon;
#pragma unroll
        for (int i = 0; i < 8 * kKeyPanels; ++i) {
          const int at = panel_piece(part * kKeyBytes + i / 8 * kPanelBytes, row, i % 8);
          squares += Piece(reinterpret_cast<const Act*>(memory.q_and_k + at)).sum_of_squares();
        }
        memory.scales[part][row] = rsqrtf(squares * (part == 0 ? a.state.shape.key_size : 1));
      },
      kk, qk);
  __syncthreads();

  Triangle& triangle = *reinterpret_cast<Triangle*>(memory.q_and_k);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = 16 * warp + 8 * half + quad();
    const float running = memory.running[i];
    const float k_factor = memory.beta[i] * memory.scales[1][i];
    const float q_factor = memory.scales[0][i];
#pragma unroll
    for (int block = 0; block < 8; ++block) {
      float p[2];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int j = 8 * block + 2 * quad_lane() + n;
        const float decay = j <= i ? __expf(running - memory.running[j]) * memory.scales[1][j] : 0;
        triangle[j][i] = kk.at[block][2 * half + n] * decay * k_factor;
        p[n] = qk.at[block][2 * half + n] * decay * q_factor;
      }
      if (i < chunk.rows) {
        Act* p_row = a.t_row(chunk.first_row + i, head) + kChunkRows;
        *reinterpret_cast<uint32_t*>(p_row + 8 * block + 2 * quad_lane()) = pack(p[0], p[1]);
      }
    }
  }
  __syncthreads();

  const int mine = threadIdx.x % kChunkRows;
  if (warp >= 2) {
    if (mine >= chunk.rows) return;
    const float so_far = expf(memory.running[mine]);
    const float last = memory.running[kChunkRows - 1];
    *a.factors_of(chunk.first_row + mine, head) = {
        so_far * memory.scales[1][mine], so_far * memory.scales[0][mine],
        expf(last - memory.running[mine]) * memory.scales[1][mine], expf(last)};
    return;
  }
  // Forward substitution in f32, one column of T a thread.
  float column[kChunkRows];
  const float beta = memory.beta[mine];
#pragma unroll
  for (int i = 0; i < kChunkRows; ++i) column[i] = i == mine ? beta : 0;
  Act* target = a.t_row(chunk.first_row, head) + mine;
#pragma unroll
  for (int j = 0; j < kChunkRows; ++j) {
    if (j < chunk.rows) target[j * a.matrices.stride] = column[j];
#pragma unroll
    for (int first = (j + 1) / 4 * 4; first < kChunkRows; first += 4) {
      const float4 four = *reinterpret_cast<const float4*>(&triangle[j][first]);
      const float entries[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        if (first + n > j) column[first + n] -= entries[n] * column[j];
      }
    }
  }
}

// One stage of the walk, in bytes.
constexpr int kKeysAt = kKeyBytes;
constexpr int kTAt = 2 * kKeyBytes;
constexpr int kPAt = kTAt + kPanelBytes;
constexpr int kValuesAt = kPAt + kPanelBytes;
constexpr int kFactorsAt = kValuesAt + kPanelBytes;
constexpr int kStageBytes = kFactorsAt + kChunkRows * sizeof(Factors);

// The chunks of a sequence. Between its saves they are worked out without a trip to memory.
class ChunkCursor {
 public:
  STRAIT_DEVICE ChunkCursor(const StepTables& step, const Sequence& sequence)
      : saves_(step.saves_of(sequence)), first_row_(sequence.first_row), rows_(sequence.rows) {}

  STRAIT_DEVICE bool at_end() const { return done_ == rows_; }

  STRAIT_DEVICE StepTables::Chunk next() {
    if (done_ == stop_) stop_ = next_stop(done_, rows_, saves_);
    const int first = done_;
    done_ = min(done_ + kChunkRows, stop_);
    return {0, first_row_ + first, done_ - first};
  }

  // The slot that also takes the state after the latest chunk, or kNoSlot.
  STRAIT_DEVICE int save_slot() const {
    return done_ == stop_ ? slot_saved_after(saves_, done_) : kNoSlot;
  }

 private:
  std::span<const Save> saves_;
  int first_row_;
  int rows_;
  int done_ = 0;
  int stop_ = 0;
};

// Everything is transposed, so that the state and every result are left operands in registers: a
// warp owns 16 value elements and shares nothing with the others.
template <class Pipe>
STRAIT_DEVICE void walk_chunks(const Arguments& a, const StepTables::Member& sequence,
                               Pipe& pipeline) {
  const int head = blockIdx.y;
  const int warp = warp_id();
  const int first_element = blockIdx.x * kPanelWidth + 16 * warp;
  const op::DeltaShape& shape = a.state.shape;
  Accumulator state[kKeyPanels];
  // visit(sum, next sum, value element, key element)
  const auto for_each_stored = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kKeyPanels; ++i) {
      state[i].for_each_pair([&](float& first, float& second, int half, int column) {
        const int element = first_element + 8 * half + quad();
        column += i * kPanelWidth;
        if (element < shape.value_size && column < shape.key_size)
          visit(first, second, element, column);
      });
    }
  };
  const auto stored = [&](int slot, int element, int column) -> float2& {
    return *reinterpret_cast<float2*>(a.state.row(slot, head, element) + column);
  };
  const auto store_state = [&](int slot) {
    for_each_stored([&](float first, float second, int element, int column) {
      stored(slot, element, column) = {first, second};
    });
  };
  if (sequence.position > 0) {
    for_each_stored([&](float& first, float& second, int element, int column) {
      const float2 pair = stored(sequence.slot, element, column);
      first = pair.x;
      second = pair.y;
    });
  }
#pragma unroll 1
  for (int row = 0; row < sequence.position - sequence.folded; ++row) {
    const float decay = a.state.pending_decay(sequence.slot, head, row);
    const float* deltas = a.state.pending_delta(sequence.slot, head, row);
    const Act* key = a.state.pending_key(sequence.slot, head, row);
    for_each_stored([&](float& first, float& second, int element, int column) {
      const float2 pair = unpack(*reinterpret_cast<const uint32_t*>(key + column));
      first = first * decay + deltas[element] * pair.x;
      second = second * decay + deltas[element] * pair.y;
    });
  }

  for (ChunkCursor cursor(a.step, sequence); !cursor.at_end();) {
    const StepTables::Chunk chunk = cursor.next();
    const std::byte* memory = shared_memory() + pipeline.acquire() * kStageBytes;
    const Shared stage = shared_address(memory);
    const auto* factors = reinterpret_cast<const Factors*>(memory + kFactorsAt);

    Accumulator missing;
    Accumulator out;
    const Strip entering[kKeyPanels] = {Strip(state[0]), Strip(state[1])};
    run_products(
        [&] {
#pragma unroll
          for (int i = 0; i < kKeyPanels; ++i) {
            multiply<Over::kColumns>(missing, entering[i], stage + kKeysAt + i * kPanelBytes);
            multiply<Over::kColumns>(out, entering[i], stage + i * kPanelBytes);
          }
        },
        [&] {
          const float decay = factors[0].state;
#pragma unroll
          for (Accumulator& panel : state) panel.for_each([&](float& s, int, int) { s *= decay; });
        },
        missing, out);

#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      const Fragment v = load_across<true>(stage + kValuesAt, step, warp);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int block = 2 * step + i / 2;
        const Factors* pair = factors + 8 * block + 2 * quad_lane();
        float* sums = &missing.at[block][i % 2 * 2];
        sums[0] = unpack(v.at[i]).x - sums[0] * pair[0].key;
        sums[1] = unpack(v.at[i]).y - sums[1] * pair[1].key;
      }
    }
    Accumulator delta;
    const Strip missing_strip(missing);
    run_products(
        [&] { multiply<Over::kColumns>(delta, missing_strip, stage + kTAt); },
        [&] { out.for_each([&](float& sum, int, int row) { sum *= factors[row].query; }); }, delta);

    const Strip delta_strip(delta);
    delta.for_each([&](float& sum, int, int row) { sum *= factors[row].delta; });
    const Strip decayed_strip(delta);
    run_products(
        [&] {
          multiply<Over::kColumns>(out, delta_strip, stage + kPAt);
#pragma unroll
          for (int i = 0; i < kKeyPanels; ++i) {
            multiply<Over::kRows>(state[i], decayed_strip, stage + kKeysAt + i * kPanelBytes);
          }
        },
        Idle{}, out, state);

    Act* target =
        a.out[chunk.first_row + quad()] + head * shape.value_size + first_element + 2 * quad_lane();
    out.for_each_pair([&](float first, float second, int half, int column) {
      const uint32_t pair = transpose_block(pack(first, second));
      const int row = column - 2 * quad_lane();
      if (row + quad() < chunk.rows && first_element + 8 * half < shape.value_size) {
        *reinterpret_cast<uint32_t*>(target + row * a.out.stride + 8 * half) = pair;
      }
    });
    if (const int slot = cursor.save_slot(); slot != kNoSlot) store_state(slot);
  }
  store_state(sequence.slot);
}

// The grid is (panels of value elements, value heads, long sequences). The first warpgroup
// computes, and the second only copies.
__global__ void __launch_bounds__(2 * kWarpgroup, 1)
    walk_kernel(const __grid_constant__ Arguments a) {
  const StepTables::Member sequence = a.step.sequences[a.first_sequence + blockIdx.z];
  await_previous();
  if (warp_id() < 4) {
    Pipeline pipeline(0, a.stages, [](int, int) {});
    return walk_chunks(a, sequence, pipeline);
  }
  const int head = blockIdx.y;
  const int thread = threadIdx.x - kWarpgroup;
  ChunkCursor cursor(a.step, sequence);
  Pipeline pipeline(sequence.chunks, a.stages, [&](int, int index) {
    const StepTables::Chunk chunk = cursor.next();
    const Shared stage = shared_address(shared_memory()) + index * kStageBytes;
    const int first_element = blockIdx.x * kPanelWidth;
    const Act* t = a.t_row(chunk.first_row, head);
    const Act* v = a.qkv[chunk.first_row] + a.state.v_at(head) + first_element;
    a.fetch_q_and_k(stage, chunk, head, thread);
    fetch_panels<2>(stage + kTAt, chunk.rows, 2 * kChunkRows, thread, kWarpgroup,
                    [&](int i) { return t + i * a.matrices.stride; });
    fetch_panels<1>(stage + kValuesAt, chunk.rows, a.state.shape.value_size - first_element, thread,
                    kWarpgroup, [&](int i) { return v + i * a.qkv.stride; });
    if (thread < kChunkRows) {
      copy_async(stage + kFactorsAt + thread * sizeof(Factors),
                 a.factors_of(chunk.first_row + min(thread, chunk.rows - 1), head),
                 thread < chunk.rows);
    }
  });
  pipeline.prime();
  for (int chunk = 0; chunk < sequence.chunks; ++chunk) {
    pipeline.acquire();
    pipeline.refill();
  }
}

}  // namespace

void gdn_chunks(const Call& call) {
  const auto& op = call.op<op::DeltaRule>();
  const Arguments a{.step = call.step,
                    .qkv = call.value(op.qkv),
                    .gates = call.value<float>(op.gates),
                    .state = DeltaState::of(call),
                    .matrices = call.value(call.launch.scratch[0]),
                    .factors = call.value<float>(call.launch.scratch[1]),
                    .out = call.value(op.out),
                    .first_sequence = call.shape.short_sequences,
                    .stages = std::min(call.gpu.shared_bytes / kStageBytes, 3)};
  const int heads = op.shape.value_heads;
  call.start(prepare_kernel, dim3(heads, call.chunks), kWarpgroup, sizeof(PrepareMemory), a);
  call.start(walk_kernel,
             dim3(ceil_div(op.shape.value_size, kPanelWidth), heads, call.shape.long_sequences),
             2 * kWarpgroup, a.stages * kStageBytes, a);
}

}  // namespace strait::cuda
