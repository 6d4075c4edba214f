#pragma once

#include "backend/cuda/device/weight_stream.cuh"

// What the products of up to eight rows share: a block of warps stages the input in shared memory,
// and its teams add up their sums.
namespace strait::cuda::short_product {

inline constexpr int kWarpsShift = 4;
inline constexpr int kWarps = 1 << kWarpsShift;
inline constexpr int kThreads = kWarps * kWarp;

// The warps' sums for one row of activations: two weight rows for each quad, padded against bank
// conflicts. There are two sets, so that a tile needs one barrier.
struct Partials {
  float2 at[2][8][kWarps + 4];
};

struct Input {
  Rows<Act> x;
  int rows;
  const StepTables::Output* selection;  // or null to take the rows in order
  NormView norm;
  Rows<Act> normed;
  Rings rings;

  int bytes_a_row() const { return StagedRows::stride(x.width) * sizeof(Act) + sizeof(Partials); }
  int shared_bytes() const { return kWarps * rings.bytes + rows * bytes_a_row(); }

  STRAIT_DEVICE Partials* partials() const {
    return reinterpret_cast<Partials*>(shared_memory() + kWarps * rings.bytes);
  }
  STRAIT_DEVICE Act* staging() const { return reinterpret_cast<Act*>(partials() + rows); }
};

// A thread's pieces when the block stages the input: each row gets a power of two of the warps.
struct StagingShare {
  int warps;
  int row;
  int first;
  int step;

  STRAIT_DEVICE explicit StagingShare(int rows) {
    const int shift = __clz(rows - 1) - 28;
    warps = 1 << shift;
    row = warp_id() >> shift;
    step = warps * kWarp * kPiece;
    first = (threadIdx.x * kPiece) & (step - 1);
  }
};

// Outside the templates, each of whose instances would get its own.
STRAIT_DEVICE float* squares_of_warps() {
  __shared__ float squares[kWarps];
  return squares;
}

// Calls wait() and then leaves the input in shared memory, normalised if there is a norm.
// rework(bits, row, column) gives what to take in place of each piece.
template <class Layout, class Wait, class Rework>
STRAIT_DEVICE void stage_input(const Input& input, bool stores_normed, Wait wait, Rework rework) {
  float* squares = squares_of_warps();
  const StagingShare share(input.rows);
  const int width = input.x.width;
  const bool active = share.row < input.rows;
  const bool has_norm = input.norm.weight.data != nullptr;
  const Act* source =
      input.x[input.selection != nullptr && active ? input.selection[share.row].row : share.row];
  Act* target = input.staging() + share.row * StagedRows::stride(width);
  Piece weight{};
  if (has_norm && share.first < width) weight = piece_of(input.norm.weight, share.first);
  wait();

  float sum = 0;
#pragma unroll 2
  for (int i = share.first; active && i < StagedRows::padded(width); i += share.step) {
    const uint4 bits =
        i < width ? rework(*reinterpret_cast<const uint4*>(source + i), share.row, i) : uint4{};
    *reinterpret_cast<uint4*>(target + i) =
        has_norm ? bits : LoneRow::staged<Layout>(bits, input.rows);
    sum += Piece(bits).sum_of_squares();
  }
  if (has_norm) {
    squares[warp_id()] = reduce_lanes(sum, Sum{});
    __syncthreads();
    const bool of_my_row = lane_id() < share.warps;
    sum = reduce_lanes<kWarps>(of_my_row ? squares[share.row * share.warps + lane_id()] : 0, Sum{});
    const float scale = inverse_rms(input.norm, __shfl_sync(kAllLanes, sum, 0), width);
    for (int i = share.first; active && i < width; i += share.step) {
      const Piece normed = normalised(Piece(target + i), scale, input.norm, weight);
      if (i + share.step < width) weight = piece_of(input.norm.weight, i + share.step);
      *reinterpret_cast<uint4*>(target + i) = LoneRow::staged<Layout>(normed.bits(), input.rows);
      if (input.normed && stores_normed) normed.store(input.normed[share.row] + i);
    }
  }
  __syncthreads();
}

template <class Layout, class Wait>
STRAIT_DEVICE void stage_input(const Input& input, Wait wait) {
  stage_input<Layout>(input, blockIdx.x == 0, wait, [](uint4 bits, int, int) { return bits; });
}

// The 2^shift warps that share a tile. For row-major weights, which wait only for memory, that is
// the whole block, whose reads of a row then lie side by side.
template <class Layout>
class Team {
 public:
  STRAIT_DEVICE explicit Team(int shift) : shift_(Layout::kHasLoneRow ? shift : kWarpsShift) {}

  STRAIT_DEVICE int member() const { return warp_ & (size() - 1); }

  STRAIT_DEVICE Strided tiles(int block, int blocks, int count) const {
    return {index() * blocks + block, count, (kWarps >> shift_) * blocks};
  }
  STRAIT_DEVICE Strided chunks(const WeightView& matrix) const {
    return {member(), ceil_div(matrix.columns, Layout::kColumns), size()};
  }

  // Adds up the members' sums of a tile. Member r gets input row r's, for tile rows quad() and
  // quad() + 8.
  STRAIT_DEVICE float2 add_up(const Input& input, float4 sums) {
    Partials* partials = input.partials();
    const int row = 2 * quad_lane();
    set_ ^= 1;
    if (row < input.rows) partials[row].at[set_][quad()][warp_] = {sums.x, sums.z};
    if (row + 1 < input.rows) partials[row + 1].at[set_][quad()][warp_] = {sums.y, sums.w};
    meet();
    if (member() >= input.rows) return {};
    const float2* of_members = &partials[member()].at[set_][quad()][warp_ - member()];
    float2 sum{};
#pragma unroll
    for (int i = quad_lane(), turn = 0; turn < kWarps / 4; i += 4, ++turn) {
      if (i < size()) sum = {sum.x + of_members[i].x, sum.y + of_members[i].y};
    }
    return {reduce_lanes<4>(sum.x, Sum{}), reduce_lanes<4>(sum.y, Sum{})};
  }

 private:
  STRAIT_DEVICE int size() const { return 1 << shift_; }
  STRAIT_DEVICE int index() const { return Layout::kHasLoneRow ? warp_ >> shift_ : 0; }

  STRAIT_DEVICE void meet() const {
    if (shift_ == 0) return __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + index()), "r"(size() * kWarp) : "memory");
  }

  int shift_;
  int warp_ = warp_id();
  int set_ = 0;
};

}  // namespace strait::cuda::short_product
