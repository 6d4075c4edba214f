#pragma once

#include "backend/cuda/device/span.cuh"

// How a warp multiplies a span of a tile by one row, for each layout. No weight is changed. The
// columns of the MMA keep the eight steps of 128 columns apart, so quad i needs only step i of the
// input, and loads that itself.
//   hold()   takes a lane's kPairs of the input, which start at column_of_pair();
//   times()  gives the lane's terms of rows quad() and quad() + 8; a quad's add up to the sums.
namespace strait::cuda::short_product {

class LoneRow {
 public:
  static constexpr int kPairs = 4;

  STRAIT_DEVICE static int column_of_pair(int i) {
    return 16 * quad() + 2 * quad_lane() + i % 2 * 8 + i / 2 * 128;
  }

 protected:
  // Two steps share a right operand that is zero outside their own two columns.
  STRAIT_DEVICE void spread(const Fragment& x) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) operands_[pair] = quad() / 2 == pair ? x : Fragment{};
  }

  template <class T = Act>
  STRAIT_DEVICE void multiply(float (&sums)[2][4], int step, const Fragment& weights) const {
    const Fragment& x = operands_[step % 8 / 2];
    mma<T>(sums[step % 2], weights, x.at[step / 8 * 2], x.at[step / 8 * 2 + 1]);
  }

  // The sums of steps 2 quad_lane() and the next, for the upper or the lower row.
  STRAIT_DEVICE static float2 own_steps(const float (&sums)[2][4], int half) {
    return {sums[0][2 * half], sums[1][2 * half + 1]};
  }
  STRAIT_DEVICE static float own_sum(const float (&sums)[2][4], int half) {
    return own_steps(sums, half).x + own_steps(sums, half).y;
  }

 private:
  Fragment operands_[4];
};

template <class T, int kPlanes>
class LoneFloatProduct : public LoneRow {
 public:
  static constexpr int kPairs = 2;

  STRAIT_DEVICE void hold(uint4 pairs) { spread({pairs.x, pairs.y}); }

  STRAIT_DEVICE float2 times(const Span& span) const {
    float sums[2][4] = {};
    span.for_each_float_step<T, kPlanes>(
        [&](int step, const Fragment& weights) { multiply(sums, step, weights); });
    return {own_sum(sums, 0), own_sum(sums, 1)};
  }
};

class LoneFp8Product : public LoneRow {
 public:
  STRAIT_DEVICE static int column_of_pair(int i) { return 4 * lane_id() + i % 2 * 2 + i / 2 * 128; }

  STRAIT_DEVICE void hold(uint4 pairs) {
    const Halves halves(pairs);
    spread({halves.pairs.x, halves.pairs.y, halves.pairs.z, halves.pairs.w});
    unit_ = halves.unit;
  }

  STRAIT_DEVICE float2 times(const Span& span) const {
    const float4 scales = span.fp8_scales();
    float sums[2][2][4] = {};
    span.for_each_fp8_step([&](int step, const Fragment& weights) {
      multiply<__half>(sums[step / 8], step, weights);
    });
    return {(own_sum(sums[0], 0) * scales.x + own_sum(sums[1], 0) * scales.z) * unit_,
            (own_sum(sums[0], 1) * scales.y + own_sum(sums[1], 1) * scales.w) * unit_};
  }

 private:
  float unit_;
};

// The codes stay tiny, and a lane scales only the two steps whose sums it holds.
template <Format kFormat>
class LoneBrickProduct : public LoneRow {
  using Brick = BrickShare<kFormat>;

 public:
  STRAIT_DEVICE void hold(uint4 pairs) {
    const uint4 raised = raised_for_step<Brick>(pairs, quad());
    const Fragment x{raised.x, raised.y, raised.z, raised.w};
    spread(x);
    if constexpr (Brick::kIsShifted) {
#pragma unroll
      for (int brick = 0; brick < 2; ++brick) {
        float sums[4] = {};
        mma(sums, filled_with(twice(1)), x.at[2 * brick], x.at[2 * brick + 1]);
        const auto lift = [&](int step) {
          return two_to(Brick::order().lift(2 * quad_lane() + step));
        };
        inputs_[brick] = {sums[0] * lift(0), sums[1] * lift(1)};
      }
    }
  }

  STRAIT_DEVICE float2 times(const Span& span) const {
    // For each half, the codes' part and the offsets', before the block's factors.
    float2 of_block[2] = {};
    float sums[2] = {};
#pragma unroll
    for (int brick = 0; brick < 2; ++brick) {
      // Wide codes leave no registers to load both bricks at once.
      if (Brick::kBits > 5 && brick > 0) __syncwarp();
      const Brick halves[] = {span.brick<kFormat>(0, brick, lane_),
                              span.brick<kFormat>(1, brick, lane_)};
      float products[2][4] = {};
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        multiply(products, 8 * brick + step, Brick::tiny_step(halves, step));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scale_steps(halves[half], own_steps(products, half), inputs_[brick], of_block[half]);
        if (Brick::kSharesBlocks && brick == 0) continue;
        // The second brick may lie past the row's end.
        const Brick scaled = span.brick<kFormat>(half, Brick::kSharesBlocks ? 0 : brick, lane_);
        const float2 parts = std::exchange(of_block[half], float2{});
        sums[half] += parts.x * scaled.block_scale(own_column());
        if constexpr (Brick::kHasOffsets) sums[half] += parts.y * scaled.block_offset(own_column());
      }
    }
    return {sums[0] * kOfTiny, sums[1] * kOfTiny};
  }

 private:
  STRAIT_DEVICE unsigned own_column() const { return lane_ % 4 * 32; }

  // For one weight row, and the lane's even and odd step.
  STRAIT_DEVICE void scale_steps(const Brick& brick, float2 products, float2 inputs,
                                 float2& parts) const {
    const unsigned even = own_column();
    const unsigned odd = even + 16;
    const float zero = -brick.zero(even);
    if constexpr (Brick::kScaleColumns == 16) {
      if constexpr (Brick::kHasZero) {
        products = {products.x + zero * inputs.x, products.y + zero * inputs.y};
      }
      parts.x = fmaf(products.y, brick.group_scale(odd),
                     fmaf(products.x, brick.group_scale(even), parts.x));
      parts.y = fmaf(inputs.y, brick.group_offset(odd),
                     fmaf(inputs.x, brick.group_offset(even), parts.y));
    } else {
      float codes = products.x + products.y;
      if constexpr (Brick::kHasZero) codes += zero * (inputs.x + inputs.y);
      if constexpr (Brick::kGroup == 0) {
        parts = {codes, inputs.x + inputs.y};
      } else {
        parts = {fmaf(codes, brick.group_scale(even), parts.x),
                 fmaf(inputs.x + inputs.y, brick.group_offset(even), parts.y)};
      }
    }
  }

  unsigned lane_ = lane_id();  // read once, so that what follows from it leaves the loop of items
  // The sums of the lane's steps in each brick, as codes of 1 would make them.
  float2 inputs_[2] = {};
};

template <class T, int kPlanes>
STRAIT_DEVICE LoneFloatProduct<T, kPlanes> lone_product_for(FloatLayout<T, kPlanes>) {
  return {};
}
STRAIT_DEVICE LoneFp8Product lone_product_for(Fp8Layout) { return {}; }
template <Format kFormat>
STRAIT_DEVICE LoneBrickProduct<kFormat> lone_product_for(BrickLayout<kFormat>) {
  return {};
}

}  // namespace strait::cuda::short_product
