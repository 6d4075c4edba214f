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
    mma<T>(sums, a, operand(step).x, operand(step).y);
  }

  STRAIT_DEVICE uint2 operand(int step) const {
    const Fragment& x = two_steps_[step / 2];
    return {x.at[step % 2 * 2], x.at[step % 2 * 2 + 1]};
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

// The tensor cores take the codes while they are tiny, and each run's scale multiplies its sums. A
// lane works out the factors of only its own 32 columns of a brick. The scales go round the quad;
// the offsets lie as one more MMA wants them, which takes them times the sums of the input.
template <Format kFormat>
class BrickProduct : public HeldRows<2 * Bricks::kColumns> {
  using Brick = BrickShare<kFormat>;
  static constexpr int kRuns = Brick::kScaleColumns == 16 ? 2 : 1;  // in a lane's columns

 public:
  STRAIT_DEVICE static void put(Shared row, int index, uint4 bits) {
    HeldRows::put(row, index, raised_for_step<Brick>(bits, lane_id() / 2));
  }

  // Column i of this product adds up step i of each brick, as codes of 1 would.
  STRAIT_DEVICE void hold(Shared first_row, int rows) {
    HeldRows::hold(first_row, rows);
    if constexpr (Brick::kIsShifted) {
      float sums[4] = {};
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        const uint32_t ones = lane_ / 4 == step ? twice(1 << Brick::order().lift(step)) : 0;
        mma(sums, {operand(step).x, operand(8 + step).x, operand(step).y, operand(8 + step).y},
            ones, ones);
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        inputs_[run] = kRuns == 2 ? float2{sums[run], sums[2 + run]}
                                  : float2{sums[0] + sums[1], sums[2] + sums[3]};
      }
    }
  }

  STRAIT_DEVICE float4 times(const Span& span) const {
    float sums[4] = {};
    float offsets[kRuns][4];
#pragma unroll
    for (int brick = 0; brick < 2; ++brick) {
      if (Brick::kBits > 4 && brick > 0)
        __syncwarp();  // there are no registers to load both at once
      const Brick halves[] = {span.brick<kFormat>(0, brick, lane_),
                              span.brick<kFormat>(1, brick, lane_)};
      float scales[kRuns][2];
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i) {
        const Brick& half = halves[i % 2];
        const unsigned column = lane_ % 4 * 32 + i / 2 * 16;
        const float scale = scales[i / 2][i % 2] = half.scale(column);
        offsets[i / 2][2 * brick + i % 2] = half.offset_of_codes(column, scale);
      }
#pragma unroll
      for (int column = 0; column < Bricks::kColumns; column += Brick::kScaleColumns) {
        float products[4] = {};
#pragma unroll
        for (int step = column / 16; step < (column + Brick::kScaleColumns) / 16; ++step)
          multiply(products, Brick::tiny_step(halves, step), 8 * brick + step);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float scale =
              __shfl_sync(kAllLanes, scales[column / 16 % kRuns][half], column / 32, 4);
          sums[2 * half] += products[2 * half] * scale;
          sums[2 * half + 1] += products[2 * half + 1] * scale;
        }
      }
    }
    if constexpr (Brick::kIsShifted) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) add_offsets(sums, offsets[run], inputs_[run]);
    }
    return {sums[0] * kOfTiny, sums[1] * kOfTiny, sums[2] * kOfTiny, sums[3] * kOfTiny};
  }

 private:
  // An MMA reads 11 bits of a float, so two more take the next 11 of each side.
  STRAIT_DEVICE static void add_offsets(float (&sums)[4], const float (&offsets)[4],
                                        float2 inputs) {
    const auto rest = [](float x) { return x - __uint_as_float(__float_as_uint(x) & 0xFFFFE000); };
    const float4 whole{offsets[0], offsets[1], offsets[2], offsets[3]};
    float terms[4] = {};
    mma_floats(terms, {rest(whole.x), rest(whole.y), rest(whole.z), rest(whole.w)}, inputs.x,
               inputs.y);
    mma_floats(terms, whole, rest(inputs.x), rest(inputs.y));
    mma_floats(terms, whole, inputs.x, inputs.y);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += terms[i];
  }

  unsigned lane_ = lane_id();
  float2 inputs_[kRuns];  // of the quad's row, in each brick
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
