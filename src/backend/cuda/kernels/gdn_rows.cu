// The GDN's passes over the rows of long sequences, before and after the delta rule.
#include "backend/cuda/device/gdn.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTileRows = 32;
constexpr int kPast = kCudaMaxTaps - 1;

struct ConvolveArguments {
  StepTables step;
  Convolution conv;
  Gates gates;
  Rows<Act> mixed;
  Rows<float> decays;
};

// The grid is (channels, chunks, tiles of a chunk). A thread slides down a piece of the channels.
__global__ void __launch_bounds__(kThreads)
    convolve_kernel(const __grid_constant__ ConvolveArguments a) {
  const StepTables::Chunk chunk = a.step.chunks[blockIdx.y];
  const Sequence& sequence = a.step.sequences[chunk.sequence];
  const int first_row = sequence.first_row;
  int begin = chunk.first_row - first_row + blockIdx.z * kTileRows;
  int end = min(begin + kTileRows, chunk.first_row - first_row + chunk.rows);
  const int channel = min((blockIdx.x * kThreads + threadIdx.x) * kPiece, a.mixed.width);
  const bool active = channel < a.mixed.width;
  Piece taps[kCudaMaxTaps];
  if (active) {
    Piece stored[kPiece / 2];
#pragma unroll
    for (int i = 0; i < kPiece / 2; ++i) stored[i] = a.conv.taps_of_pair(channel + 2 * i);
#pragma unroll
    for (int back = 0; back < kCudaMaxTaps; ++back) {
      taps[back] =
          Piece::of([&](int i) { return stored[i / 2][i % 2 * kCudaMaxTaps + kPast - back]; });
    }
  }
  await_previous();

  const int heads = a.decays.width / 2;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < (end - begin) * heads;
       i += gridDim.x * kThreads) {
    const int row = first_row + begin + i / heads;
    const float2 gates = Gates::from(a.gates.a[row][i % heads], a.gates.b[row][i % heads],
                                     a.gates.constants(i % heads));
    a.decays[row][i % heads] = gates.x;
    a.decays[row][heads + i % heads] = gates.y;
  }

  // The sequence's first tile takes every row that needs the history, so it may then replace it.
  const bool opens = begin == 0;
  begin = opens ? 0 : max(begin, kPast);
  end = opens ? max(end, kPast) : end;
  if (!active || begin >= end) return;
  const auto input = [&](int row) {
    if (row >= 0) return *reinterpret_cast<const uint4*>(a.conv.x[first_row + row] + channel);
    if (!a.conv.remembers(sequence.position, -row)) return uint4{};
    return *reinterpret_cast<const uint4*>(a.conv.past(sequence.slot, sequence.position + row) +
                                           channel);
  };
  constexpr int kBatch = 8;
  uint4 window[kPast + kBatch];
#pragma unroll
  for (int i = 0; i < kPast; ++i) window[i] = input(begin - kPast + i);
  for (int first = begin; first < end; first += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      window[kPast + i] =
          *reinterpret_cast<const uint4*>(a.conv.x[first_row + min(first + i, end - 1)] + channel);
    }
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      Piece sum{};
#pragma unroll
      for (int back = kPast; back >= 0; --back) {
        const Piece x(window[kPast + n - back]);
        sum = Piece::of([&](int i) { return sum[i] + taps[back][i] * x[i]; });
      }
      if (first + n < end) {
        Piece::of([&](int i) {
          return silu(sum[i]);
        }).store(a.mixed[first_row + first + n] + channel);
      }
    }
#pragma unroll
    for (int i = 0; i < kPast; ++i) window[i] = window[kBatch + i];
  }
  if (!opens) return;
  const auto remember = [&](int slot, int rows) {
    for (int back = 1; a.conv.remembers(sequence.position + rows, back); ++back) {
      *reinterpret_cast<uint4*>(a.conv.past(slot, sequence.position + rows - back) + channel) =
          input(rows - back);
    }
  };
  for (const Save& save : a.step.saves_of(sequence)) remember(save.slot, save.after);
  remember(sequence.slot, sequence.rows);
}

struct GatedNormArguments {
  Rows<Act> x;
  OutputNorm output;
  int first_row;
};

constexpr int kNormThreads = 256;
constexpr int kHeadsAPass = kNormThreads / OutputNorm::kLanes;

// One block a row.
__global__ void __launch_bounds__(kNormThreads)
    gated_norm_kernel(const __grid_constant__ GatedNormArguments a) {
  const int size = a.output.norm.weight.columns;
  const int row = a.first_row + blockIdx.x;
  const int first = threadIdx.x % OutputNorm::kLanes * kPiece;
  const Piece weight = first < size ? piece_of(a.output.norm.weight, first) : Piece{};
  await_previous();
  for (int start = 0; start < a.x.width; start += kHeadsAPass * size) {
    const int column = start + threadIdx.x / OutputNorm::kLanes * size + first;
    const bool active = first < size && column < a.x.width;
    const Piece x = active ? Piece(a.x[row] + column) : Piece{};
    const Piece z = active ? Piece(a.output.gate[row] + column) : Piece{};
    const Piece normed = a.output.apply(x, a.output.factors(weight, z));
    if (active) store(a.output.out, row, column, normed);
  }
}

}  // namespace

void gdn_convolve(const Call& call) {
  const ConvolveArguments a{call.step, Convolution::of(call), Gates::of(call),
                            call.value(call.op<op::Convolve>().out),
                            call.value<float>(call.op<op::DecayGates>().out)};
  const dim3 grid(ceil_div(a.mixed.width, kThreads * kPiece), call.chunks, kChunkRows / kTileRows);
  call.start(convolve_kernel, grid, kThreads, 0, a);
}

void gated_norm(const Call& call) {
  call.start(gated_norm_kernel, call.shape.long_rows, kNormThreads, 0,
             {call.value(call.op<op::GatedNorm>().x), OutputNorm::of(call), call.shape.short_rows});
}

}  // namespace strait::cuda
