#pragma once

#include "backend/cuda/device/bit_tricks.cuh"
#include "backend/cuda/device/tensor_cores.cuh"
#include "plan/cuda_packing.h"

namespace strait::cuda {

STRAIT_DEVICE Fragment filled_with(uint32_t pair) { return {pair, pair, pair, pair}; }

// Up to eight rows of activations in shared memory, padded with zeros to whole blocks of 128
// columns, in the form that a layout multiplies by.
struct Staging {
  Act* data;
  int rows;
  int width;

  STRAIT_PORTABLE int padded() const { return (width + Bricks::kColumns - 1) & -Bricks::kColumns; }
  // Elements from row to row; the extra piece spreads the rows over the banks.
  STRAIT_PORTABLE int stride() const { return padded() + kPiece; }
  STRAIT_PORTABLE int bytes() const {
    return (rows * stride() + padded() / Bricks::kColumns * kCudaFewRows) * sizeof(Act);
  }

  STRAIT_DEVICE uint4& piece(int row, int column) const {
    return *reinterpret_cast<uint4*>(data + row * stride() + column);
  }
  // For f16: what 1 stands for, in each block's eight rows.
  STRAIT_DEVICE Act* units() const { return data + rows * stride(); }

  // Whether any lane of the warp has a piece to put, where they have consecutive ones.
  STRAIT_DEVICE bool reaches(int column) const { return (column & -(kWarp * kPiece)) < width; }

  // The whole warp calls it, with consecutive pieces.
  template <class Layout>
  STRAIT_DEVICE void put(int row, int column, uint4 bits) const {
    if constexpr (Layout::kTakesHalves) return put_halves(row, column, bits);
    if (Layout::kHasLoneRow && rows == 1) {
      const auto scaled = [](uint32_t pair) { return fma_pairs(pair, twice_two_to(64)); };
      bits = {scaled(bits.x), scaled(bits.y), scaled(bits.z), scaled(bits.w)};
    }
    if (column < padded()) piece(row, column) = bits;
  }

  // Calls visit(column, bits) for the pieces `first`, `first` + `step`, ... of a row, as far as
  // reaches() goes. Several loads are in flight at once.
  template <class Visit>
  STRAIT_DEVICE void for_each_piece(const Act* source, int first, int step, Visit visit) const {
    const auto load = [&](int i) {
      return i < width ? *reinterpret_cast<const uint4*>(source + i) : uint4{};
    };
#pragma unroll 1
    for (; reaches(first); first += 3 * step) {
      const uint4 loaded[] = {load(first), load(first + step), load(first + 2 * step)};
#pragma unroll
      for (int n = 0; n < 3; ++n) {
        if (n > 0 && !reaches(first + n * step)) return;
        visit(first + n * step, loaded[n]);
      }
    }
  }

 private:
  // FP8 codes become f16 in one instruction, so their input does too. With the warp's largest
  // element moved to 2^14, all those down to 2^-31 of it stay exact. Pairs come in the order in
  // which ldmatrix deals bytes out: of 16 columns, the even pairs and then the odd ones.
  STRAIT_DEVICE void put_halves(int row, int column, uint4 bits) const {
    const int top = __reduce_max_sync(kAllLanes, __float_as_int(largest_of(bits)));
    const int exponent = max(top >> 23, 15) - 14;
    const float factor = __int_as_float((254 - exponent) << 23);
    const auto narrowed = [&](uint32_t pair) {
      const __half2 halves = __floats2half2_rn(unpack(pair).x * factor, unpack(pair).y * factor);
      return reinterpret_cast<const uint32_t&>(halves);
    };
    if (column >= padded()) return;
    units()[(column >> 7) * kCudaFewRows + row] = __ushort_as_bfloat16(exponent << 7);
    auto* even = reinterpret_cast<uint2*>(&piece(row, column & -16)) + (column >> 3 & 1);
    even[0] = {narrowed(bits.x), narrowed(bits.z)};
    even[2] = {narrowed(bits.y), narrowed(bits.w)};
  }
};

// A lane's view of a Staging, as the right operand of an MMA.
class StagedRows {
 public:
  STRAIT_DEVICE explicit StagedRows(const Staging& x)
      : address_(shared_address(&x.piece(min(lane_id() % 8, x.rows - 1), lane_id() / 8 * kPiece))),
        units_(shared_address(x.units() + 2 * quad_lane())) {}

  STRAIT_DEVICE StagedRows from(int column) const {
    StagedRows rest = *this;
    rest.address_ += column * sizeof(Act);
    static_assert(Bricks::kColumns == 8 * kCudaFewRows * sizeof(Act));
    rest.units_ += column >> 3;
    return rest;
  }

  // sums += a times columns 16 step to 16 step + 15. Steps must come in order, from 0.
  template <class T = Act>
  STRAIT_DEVICE void multiply(float (&sums)[4], const Fragment& a, int step) {
    if (step / 2 != loaded_) two_steps_ = load_blocks(address_ + 64 * (loaded_ = step / 2));
    mma<T>(sums, a, two_steps_.at[step % 2 * 2], two_steps_.at[step % 2 * 2 + 1]);
  }

  // Of the lane's two rows.
  STRAIT_DEVICE float2 units() const {
    uint32_t pair;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(pair) : "r"(units_) : "memory");
    return unpack(pair);
  }

 private:
  Shared address_;
  Shared units_;
  Fragment two_steps_;
  int loaded_ = -1;
};

// One staged row, for bricks. The columns of the MMA then serve to keep the sums of a brick's eight
// steps apart, so lane t of a quad gets those of steps 2 t and 2 t + 1.
class LoneRow {
 public:
  // The row is staged times this, so that its products with tiny codes are normal floats.
  static constexpr double kFactor = 0x1p64;
  // The code that add_up_steps() multiplies by.
  static constexpr float kSumUnit = 128;

  // A chunk has one or two `bricks`. No two rows that ldmatrix reads together share a bank.
  STRAIT_DEVICE LoneRow(const Act* data, int bricks) {
    constexpr int kNextBrick = kBrickBytes / sizeof(uint4);
    __shared__ alignas(32) uint4 zeros[kNextBrick + 2];
    const int step = lane_id() % 8;
    const int piece = lane_id() / 8 % 2;
    const Shared of_step = shared_address(data + 16 * step);
    steps_ = of_step + 16 * (piece ^ step / 4) + lane_id() / 16 * (bricks - 1) * kBrickBytes;
    zeros[1 - piece] = zeros[kNextBrick + 1 - piece] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool mine = step / 2 == 2 * i + lane_id() / 16;
      own_steps_[i] = opaque(mine ? of_step + 16 * piece : shared_address(&zeros[1 - piece]));
      column_bytes_[i] = opaque(mine ? sizeof(Act) : 0);
    }
  }

  STRAIT_DEVICE LoneRow from(int column) const {
    LoneRow rest = *this;
    rest.steps_ += column * sizeof(Act);
#pragma unroll
    for (int i = 0; i < 2; ++i) rest.own_steps_[i] += column * column_bytes_[i];
    return rest;
  }

  // Multiplies by the first or the second brick's codes_of(step). Two steps share a right operand
  // that is zero outside their own two columns, so each needs its own sums: the even columns of
  // sums[0] and the odd columns of sums[1] count.
  template <class CodesOf>
  STRAIT_DEVICE void multiply(int brick, float (&sums)[2][4], CodesOf codes_of) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Fragment x = load_blocks(own_steps_[i] + brick * kBrickBytes);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        mma(sums[step % 2], codes_of(4 * i + step), x.at[step / 2 * 2], x.at[step / 2 * 2 + 1]);
      }
    }
  }

  template <int kBricks>
  STRAIT_DEVICE void add_up_steps(float (&sums)[kBricks][4]) const {
    const Fragment x = load_blocks(steps_);
#pragma unroll
    for (int i = 0; i < kBricks; ++i) {
      mma(sums[i], filled_with(twice(kSumUnit)), x.at[2 * i], x.at[2 * i + 1]);
    }
  }

 private:
  static constexpr int kBrickBytes = Bricks::kColumns * sizeof(Act);

  // The rows that this lane gives ldmatrix: for all steps, and for the first and the last four.
  Shared steps_;
  Shared own_steps_[2];
  uint32_t column_bytes_[2];  // 0 where the lane points at zeros
};

}  // namespace strait::cuda
