#pragma once

#include "backend/cuda/device/block_stream.cuh"

// What the products of up to eight rows share: a block of warps stages the input in shared memory,
// and its teams add up their sums. Each instruction between the wait and the last store is paid for
// in every layer, so all that can be is worked out before.
namespace strait::cuda::short_product {

inline constexpr int kWarpsShift = 4;
inline constexpr int kWarps = 1 << kWarpsShift;
static_assert(kWarps == kMostStreams);
inline constexpr int kThreads = kWarps * kWarp;

// A team keeps the sums of up to this many (tile, input row) pairs before it adds them up.
inline constexpr int kSlots = kCudaFewRows;

// By slot, row of the tile and warp.
using Partials = float[kSlots][16][kWarps];

STRAIT_DEVICE int bits_for(int count) { return 32 - __clz(count - 1); }

// Of up to kWarps floats in shared memory, a power of two of them, in a fixed order.
STRAIT_DEVICE float sum_of(const float* terms, int count) {
  if (count < 4) return count == 1 ? terms[0] : terms[0] + terms[1];
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kWarps; i += 4) {
    const float4 four = i < count ? *reinterpret_cast<const float4*>(terms + i) : float4{};
    sum += (four.x + four.y) + (four.z + four.w);
  }
  return sum;
}

struct Input {
  Rows<Act> x;
  int rows;
  const StepTables::Output* selection;  // or null to take the rows in order
  NormView norm;
  Rows<Act> normed;
  Rings rings;

  // Beside the rings, for so many rows.
  int other_bytes(int count) const {
    return sizeof(Partials) + Staging{nullptr, count, x.width}.bytes();
  }
  int shared_bytes() const { return kWarps * rings.bytes + other_bytes(rows); }

  STRAIT_DEVICE Partials& partials() const {
    return *reinterpret_cast<Partials*>(shared_memory() + kWarps * rings.bytes);
  }
  STRAIT_DEVICE Staging staging() const {
    return {reinterpret_cast<Act*>(&partials() + 1), rows, x.width};
  }
};

// Stages the input, normalised if there is a norm. Each row gets a power of two of the warps. It is
// made before the kernel asks for its weights, so that the norm's do not queue up behind those.
class Stager {
 public:
  STRAIT_DEVICE explicit Stager(const Input& input) : input_(input) {
    const int shift = kWarpsShift - bits_for(input.rows);
    const int warp = warp_id();
    row_ = warp >> shift;
    step_ = kWarp * kPiece << shift;
    first_ = row_ < input.rows ? threadIdx.x * kPiece & (step_ - 1) : 1 << 30;
    source_ =
        input.x[input.selection != nullptr && row_ < input.rows ? input.selection[row_].row : row_];
    // Until the products start, the partials' memory holds each warp's sum of squares, by row.
    squares_ = input.partials()[0][min(row_, kCudaFewRows - 1)];
    mine_ = warp;
    const WeightView& weight = input.norm.weight;
    if (weight.data == nullptr) return;
    if (lane_id() < kCudaFewRows) input.partials()[0][lane_id()][warp] = 0;
    __syncwarp();
    if (weight.dtype == DType::kBF16 && first_ < input.x.width)
      first_weights_ = __ldg(reinterpret_cast<const uint4*>(weight.data) + first_ / kPiece);
#pragma unroll 1
    for (int i = first_; i < input.x.width; i += step_)
      prefetch_line(weight.data + i * size_of(weight.dtype));
  }

  // Calls wait() first. The first block also writes the norm's result out.
  template <class Layout, bool kMayNorm = true, class Wait>
  STRAIT_DEVICE void run(Wait wait) const {
    const bool stores_normed = blockIdx.x == 0;
    const Staging staging = input_.staging();
    const NormView& norm = input_.norm;
    const bool has_norm = kMayNorm && norm.weight.data != nullptr;
    const auto weight_at = [&](int i) {
      return piece_of(norm.weight, min(i, staging.width - kPiece));
    };
    wait();

    float sum = 0;
    staging.for_each_piece(source_, first_, step_, [&](int i, uint4 bits) {
      if (!has_norm) return staging.put<Layout>(row_, i, bits);
      if (i < staging.padded()) staging.piece(row_, i) = bits;
      sum += Piece(bits).sum_of_squares();
    });
    if (has_norm) {
      const bool active = staging.reaches(first_);
      if (active) squares_[mine_] = reduce_lanes(sum, Sum{});
      __syncthreads();
      if (active) {
        const float scale = inverse_rms(norm, sum_of(squares_, kWarps), staging.width);
        Piece weight =
            norm.weight.dtype == DType::kBF16 ? Piece(first_weights_) : weight_at(first_);
#pragma unroll 1
        for (int i = first_;;) {
          const Piece x(i < staging.width ? staging.piece(row_, i) : uint4{});
          const uint4 bits = normalised(x, scale, norm, weight).bits();
          const bool last = !staging.reaches(i + step_);
          if (!last) weight = weight_at(i + step_);
          staging.put<Layout>(row_, i, bits);
          if (stores_normed && input_.normed && i < staging.width)
            *reinterpret_cast<uint4*>(input_.normed[row_] + i) = bits;
          if (last) break;
          i += step_;
        }
      }
    }
    __syncthreads();
  }

 private:
  const Input& input_;
  const Act* source_;
  uint4 first_weights_{};  // of the norm, if they are bf16
  float* squares_;
  int mine_;
  int row_;
  int first_;
  int step_;
};

// The 2^shift warps that share a tile. For row-major weights, which wait only for memory, that is
// the whole block, whose reads of a row then lie side by side. It adds up several tiles at once,
// with a thread on each result.
template <class Layout>
class Team {
 public:
  // It takes every `blocks`-th of `count` tiles, and keeps the sums of `rows` input rows.
  STRAIT_DEVICE Team(const Input& input, int shift, int rows, int block, int blocks, int count)
      : shift_(Layout::kHasLoneRow ? shift : kWarpsShift),
        rows_shift_(bits_for(rows)),
        tiles_{index() * blocks + block, count, (kWarps >> shift_) * blocks},
        partials_(input.partials()),
        tile_(slot() < slots() && row() < rows
                  ? tiles_.first + (slot() >> rows_shift_) * tiles_.step
                  : 1 << 30) {}

  STRAIT_DEVICE Strided tiles() const { return tiles_; }
  STRAIT_DEVICE Strided chunks(int first, int end) const { return {first + member(), end, size()}; }

  // The result that this thread finishes next, if has_result().
  STRAIT_DEVICE bool has_result() const { return tile_ < tiles_.end; }
  STRAIT_DEVICE int tile() const { return tile_; }
  STRAIT_DEVICE int row() const { return slot() & ((1 << rows_shift_) - 1); }
  STRAIT_DEVICE int row_of_tile() const { return threadIdx.x % 16; }

  // Takes this warp's sums of a tile, for the input rows from `first_row` on. Now and then half a
  // warp with a result calls finish(sum), and then all call moved_on().
  template <class Finish, class MovedOn = Idle>
  STRAIT_DEVICE void add(int tile, float4 sums, int first_row, Finish finish,
                         MovedOn moved_on = {}) {
    const auto keep = [&](unsigned row, float upper, float lower) {
      if (row >> rows_shift_ != 0) return;
      partials_[filled_ + row][quad()][warp_] = upper;
      partials_[filled_ + row][quad() + 8][warp_] = lower;
    };
    keep(2 * quad_lane() - first_row, sums.x, sums.z);
    keep(2 * quad_lane() + 1 - first_row, sums.y, sums.w);
    filled_ += 1 << rows_shift_;
    const bool last = tile + tiles_.step >= tiles_.end;
    if (filled_ < slots() && !last) return;
    meet();
    if (has_result()) finish(sum_of(&partials_[slot()][row_of_tile()][warp_ - member()], size()));
    if (last) return;
    filled_ = 0;
    tile_ += (slots() >> rows_shift_) * tiles_.step;
    moved_on();
    meet();
  }

 private:
  STRAIT_DEVICE int size() const { return 1 << shift_; }
  STRAIT_DEVICE int member() const { return warp_ & (size() - 1); }
  STRAIT_DEVICE int index() const { return Layout::kHasLoneRow ? warp_ >> shift_ : 0; }
  STRAIT_DEVICE int slots() const { return min(2 * size(), kSlots); }
  STRAIT_DEVICE int slot() const { return 2 * member() + lane_id() / 16; }

  STRAIT_DEVICE void meet() const {
    if (!Layout::kHasLoneRow) return __syncthreads();
    if (shift_ == 0) return __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + index()), "r"(size() * kWarp) : "memory");
  }

  int warp_ = warp_id();
  int shift_;
  int rows_shift_;
  Strided tiles_;
  Partials& partials_;
  int tile_;
  int filled_ = 0;
};

// The sum of the tile's row eight further down, in the lanes of the upper rows.
STRAIT_DEVICE float of_lower_row(float sum) {
  return __shfl_down_sync(0xFFFF << (lane_id() & 16), sum, 8);
}

}  // namespace strait::cuda::short_product
