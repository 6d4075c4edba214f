#pragma once

#include "backend/cuda/device/span.cuh"

// How a warp multiplies a span of a tile by several rows, for each layout. No weight is changed.
//   put()    writes a row of the input to shared memory, a piece a lane, in the form that suits;
//   hold()   takes the rows into registers;
//   times()  gives the sums as an MMA leaves them: the input rows are its columns.
namespace strait::cuda::short_product {

// The right operands of the MMAs.
template <int kColumns>
class HeldRows {
 public:
  STRAIT_DEVICE static void put(Shared row, int /*index*/, uint4 bits) {
    pointer_to<uint4>(row)[lane_id()] = bits;
  }

  STRAIT_DEVICE void hold(Shared first_row, int rows) {
    const Shared mine =
        first_row + min(lane_id() % 8, rows - 1) * kStagedRowBytes + lane_id() / 8 * 16;
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i) two_steps_[i] = load_blocks(mine + 64 * i);
  }

 protected:
  // sums += a times columns 16 step to 16 step + 15.
  template <class T = Act>
  STRAIT_DEVICE void multiply(float (&sums)[4], const Fragment& a, int step) const {
    const Fragment& x = two_steps_[step / 2];
    mma<T>(sums, a, x.at[step % 2 * 2], x.at[step % 2 * 2 + 1]);
  }

 private:
  Fragment two_steps_[kColumns / 32];
};

template <class T, int kPlanes>
class FloatProduct : public HeldRows<kSpanBytes / sizeof(T)> {
 public:
  STRAIT_DEVICE float4 times(const Span& span) const {
    float sums[2][4] = {};
    span.for_each_float_step<T, kPlanes>(
        [&](int step, const Fragment& weights) { this->multiply(sums[step % 2], weights, step); });
    return both_sets(sums);
  }
};

class Fp8Product : public HeldRows<kSpanBytes> {
 public:
  // Pairs come in the order in which ldmatrix deals bytes out: of 16 columns, the even pairs and
  // then the odd ones.
  STRAIT_DEVICE void put(Shared row, int index, uint4 bits) {
    const Halves halves(bits);
    if (index == 2 * quad_lane()) units_.x = halves.unit;
    if (index == 2 * quad_lane() + 1) units_.y = halves.unit;
    uint2* even = pointer_to<uint2>(row) + lane_id() / 2 * 4 + lane_id() % 2;
    even[0] = {halves.pairs.x, halves.pairs.z};
    even[2] = {halves.pairs.y, halves.pairs.w};
  }

  STRAIT_DEVICE float4 times(const Span& span) const {
    const float4 scales = span.fp8_scales();
    float products[2][4] = {};
    span.for_each_fp8_step([&](int step, const Fragment& weights) {
      multiply<__half>(products[step / 8], weights, step);
    });
    return {(products[0][0] * scales.x + products[1][0] * scales.z) * units_.x,
            (products[0][1] * scales.x + products[1][1] * scales.z) * units_.y,
            (products[0][2] * scales.y + products[1][2] * scales.w) * units_.x,
            (products[0][3] * scales.y + products[1][3] * scales.w) * units_.y};
  }

 private:
  float2 units_{};  // of the lane's two rows
};

// The tensor cores take the codes, and each run's scale multiplies its sum.
template <Format kFormat>
class BrickProduct : public HeldRows<2 * Bricks::kColumns> {
  using Brick = BrickShare<kFormat>;

 public:
  STRAIT_DEVICE float4 times(const Span& span) const {
    float sums[4] = {};
#pragma unroll
    for (int brick = 0; brick < 2; ++brick) {
      if (brick > 0) __syncwarp();  // there are no registers to load both bricks at once
      const Brick halves[] = {span.brick<kFormat>(0, brick, lane_),
                              span.brick<kFormat>(1, brick, lane_)};
#pragma unroll
      for (int column = 0; column < Bricks::kColumns; column += Brick::kScaleColumns) {
        float products[4] = {};
        float inputs[4] = {};
#pragma unroll
        for (int step = column / 16; step < (column + Brick::kScaleColumns) / 16; ++step) {
          multiply(products,
                   {halves[0].pair(2 * step), halves[1].pair(2 * step),
                    halves[0].pair(2 * step + 1), halves[1].pair(2 * step + 1)},
                   8 * brick + step);
          if constexpr (Brick::kHasOffsets)
            multiply(inputs, filled_with(twice_two_to(0)), 8 * brick + step);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[i] += products[i] * halves[i / 2].pair_scale(column);
          if constexpr (Brick::kHasOffsets) sums[i] += inputs[i] * halves[i / 2].offset(column);
        }
      }
    }
    return {sums[0], sums[1], sums[2], sums[3]};
  }

 private:
  unsigned lane_ = lane_id();
};

template <class T, int kPlanes>
STRAIT_DEVICE FloatProduct<T, kPlanes> product_for(FloatLayout<T, kPlanes>) {
  return {};
}
STRAIT_DEVICE Fp8Product product_for(Fp8Layout) { return {}; }
template <Format kFormat>
STRAIT_DEVICE BrickProduct<kFormat> product_for(BrickLayout<kFormat>) {
  return {};
}

}  // namespace strait::cuda::short_product
