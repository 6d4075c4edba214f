#pragma once

#include "backend/cuda/device/weight_layouts.cuh"
#include "backend/cuda/kernels/short_product.h"

// How a warp multiplies a span of a tile, for each layout. No weight is changed. They offer:
//   put()    writes a row of the input to shared memory, a piece a lane, in the form that suits;
//   hold()   takes the rows into registers;
//   times()  gives the sums as an MMA leaves them: the input rows are its columns.
namespace strait::cuda::short_product {

// Where a warp's span lies in shared memory.
struct Span {
  Shared upper;
  int to_lower;
  Shared scales;
};

template <class T>
STRAIT_DEVICE T* pointer_to(Shared address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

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

inline constexpr int kToSecondChunk = RowMajor<1>::kHalfBytes;

// F16 and F32 reach the tensor cores as sums of bf16 planes, which is exact.
template <class T, int kPlanes>
class FloatProduct : public HeldRows<kSpanBytes / sizeof(T)> {
 public:
  STRAIT_DEVICE float4 times(const Span& span) const {
    const Shared mine = RowMajor<1>::lane_address(span.upper, span.to_lower);
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < kSpanBytes / sizeof(T) / 16; ++step) {
      Fragment planes[kPlanes];
      if constexpr (kPlanes == 1) {
        planes[0] = RowMajor<1>::load_step(mine + step / 4 * kToSecondChunk, step % 4);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int byte = (16 * step + i / 2 * 8 + 2 * quad_lane()) * sizeof(T);
          const Shared chunk = span.upper + i % 2 * span.to_lower + byte / 128 * kToSecondChunk;
          const T* pair = pointer_to<T>(RowMajor<1>::address(chunk, quad(), byte % 128));
          split(pair[0], pair[1], planes, i);
        }
      }
#pragma unroll
      for (const Fragment& plane : planes) this->multiply(sums[step % 2], plane, step);
    }
    return both_sets(sums);
  }
};

// FP8 codes become f16 in one instruction, so their input does too. With a row's largest element
// moved to 2^14, all those down to 2^-31 of it stay exact.
class Fp8Product : public HeldRows<kSpanBytes> {
 public:
  // Pairs come in the order in which ldmatrix deals bytes out: of 16 columns, the even pairs and
  // then the odd ones.
  STRAIT_DEVICE void put(Shared row, int index, uint4 bits) {
    const int top = __reduce_max_sync(kAllLanes, __float_as_int(largest_of(bits)));
    const int exponent = max(top >> 23, 15) - 14;
    const float factor = __int_as_float((254 - exponent) << 23);
    const auto narrowed = [&](uint32_t pair) {
      const __half2 halves = __floats2half2_rn(unpack(pair).x * factor, unpack(pair).y * factor);
      return reinterpret_cast<const uint32_t&>(halves);
    };
    const float unit = __int_as_float(exponent << 23) * kFp8OfAHalf;
    if (index == 2 * quad_lane()) units_.x = unit;
    if (index == 2 * quad_lane() + 1) units_.y = unit;
    __syncwarp();
    uint2* even = pointer_to<uint2>(row) + lane_id() / 2 * 4 + lane_id() % 2;
    even[0] = {narrowed(bits.x), narrowed(bits.z)};
    even[2] = {narrowed(bits.y), narrowed(bits.w)};
  }

  STRAIT_DEVICE float4 times(const Span& span) const {
    const Shared mine = RowMajor<1>::lane_address(span.upper, span.to_lower);
    float products[2][4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int chunk = i % 2;
      const Fragment codes = RowMajor<1>::load_step(mine + chunk * kToSecondChunk, i / 2);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const uint2 upper = fp8_to_halves(codes.at[2 * n]);
        const uint2 lower = fp8_to_halves(codes.at[2 * n + 1]);
        multiply<__half>(products[chunk], {upper.x, lower.x, upper.y, lower.y},
                         8 * chunk + i / 2 * 2 + n);
      }
    }
    const float* scales = pointer_to<float>(span.scales) + quad();
    const auto sum = [&](int i, float unit) {
      return (products[0][i] * scales[i / 2 * 8] + products[1][i] * scales[16 + i / 2 * 8]) * unit;
    };
    return {sum(0, units_.x), sum(1, units_.y), sum(2, units_.x), sum(3, units_.y)};
  }

 private:
  float2 units_{};  // what 1 stands for, in the lane's two rows
};

template <Format kFormat>
STRAIT_DEVICE BrickShare<kFormat> brick_of(const Span& span, int half, int brick) {
  return BrickShare<kFormat>(pointer_to<std::byte>(span.upper + half * span.to_lower +
                                                   brick * BrickShare<kFormat>::kBytes));
}

// The tensor cores take the codes, and each run's scale multiplies its sum.
template <Format kFormat>
class BrickProduct : public HeldRows<2 * Bricks::kColumns> {
  using Brick = BrickShare<kFormat>;

 public:
  STRAIT_DEVICE float4 times(const Span& span) const {
    float sums[4] = {};
#pragma unroll
    for (int brick = 0; brick < 2; ++brick) {
      const Brick halves[] = {brick_of<kFormat>(span, 0, brick), brick_of<kFormat>(span, 1, brick)};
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
};

// The same for one row, in far fewer instructions. The codes stay tiny, and the columns of the MMA
// keep the sums of a brick's eight steps apart, so lane t of a quad scales only those of steps 2 t
// and 2 t + 1.
template <Format kFormat>
class LoneBrickProduct {
  using Brick = BrickShare<kFormat>;

 public:
  // Times 2^64, so that the products with tiny codes are normal floats.
  STRAIT_DEVICE static void put(Shared row, int /*index*/, uint4 bits) {
    const auto scaled = [](uint32_t pair) { return fma_pairs(pair, twice_two_to(64)); };
    pointer_to<uint4>(row)[lane_id()] = {scaled(bits.x), scaled(bits.y), scaled(bits.z),
                                         scaled(bits.w)};
  }

  // Two steps share a right operand that is zero outside their own two columns.
  STRAIT_DEVICE void hold(Shared row, int /*rows*/) {
    const Fragment x =
        load_blocks(row + lane_id() % 8 * 32 + lane_id() / 8 % 2 * 16 + lane_id() / 16 * 256);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) operands_[pair].at[i] = quad() / 2 == pair ? x.at[i] : 0;
    }
    if constexpr (Brick::kHasZero || Brick::kHasOffsets) {
#pragma unroll
      for (int brick = 0; brick < 2; ++brick) {
        float sums[4] = {};
        mma(sums, filled_with(twice(kSumUnit)), x.at[2 * brick], x.at[2 * brick + 1]);
        inputs_[brick] = {sums[0], sums[1]};
      }
    }
  }

  STRAIT_DEVICE float4 times(const Span& span) const {
    // For each half, the codes' part and the offsets': before the block's scales, and after.
    float2 of_block[2] = {};
    float2 sums[2] = {};
#pragma unroll
    for (int brick = 0; brick < 2; ++brick) {
      const Brick halves[] = {brick_of<kFormat>(span, 0, brick), brick_of<kFormat>(span, 1, brick)};
      // The even columns of the first set count, and the odd columns of the second.
      float products[2][4] = {};
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        mma(products[step % 2],
            {halves[0].tiny_pair(2 * step), halves[1].tiny_pair(2 * step),
             halves[0].tiny_pair(2 * step + 1), halves[1].tiny_pair(2 * step + 1)},
            operands_[step / 2].at[2 * brick], operands_[step / 2].at[2 * brick + 1]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scale_steps(halves[half], {products[0][2 * half], products[1][2 * half + 1]},
                    inputs_[brick], of_block[half]);
        if (Brick::kSharesBlocks && brick == 0) continue;
        const float2 parts = std::exchange(of_block[half], float2{});
        sums[half].x += parts.x * halves[half].block_scale(32 * quad_lane());
        if constexpr (Brick::kHasOffsets)
          sums[half].y += parts.y * halves[half].block_offset(32 * quad_lane());
      }
    }
    // With the input's 2^64, it makes up for the codes' 2^-133.
    constexpr float kOfTiny = 0x1p69F;
    const float of_codes = kOfTiny / static_cast<float>(1 << Brick::order().lift(2 * quad_lane()));
    const auto total = [&](float2 parts) {
      float sum = parts.x * of_codes;
      if constexpr (Brick::kHasOffsets) sum += parts.y * (kOfTiny / kSumUnit);
      return reduce_lanes<4>(sum, Sum{});
    };
    return {total(sums[0]), 0, total(sums[1]), 0};
  }

 private:
  // The code that the sums of the input are made with.
  static constexpr float kSumUnit = 128;

  // For one weight row, and the lane's even and odd step. The even step's lift stays in.
  STRAIT_DEVICE static void scale_steps(const Brick& brick, float2 products, float2 inputs,
                                        float2& parts) {
    constexpr int kEvenLift = Brick::order().lift(0);
    constexpr float kOfOdd = 1.0F / (1 << (Brick::order().lift(1) - kEvenLift));
    static_assert(!Brick::kHasZero || Brick::order().lift(2) == 0);
    const unsigned even = 32 * quad_lane();
    const unsigned odd = even + 16;
    const float zero = brick.zero(even) / -kSumUnit;
    if constexpr (Brick::kScaleColumns == 16) {
      products.y *= kOfOdd;
      if constexpr (Brick::kHasZero) {
        products = {products.x + zero * inputs.x, products.y + zero * inputs.y};
      }
      parts.x = fmaf(products.y, brick.group_scale(odd),
                     fmaf(products.x, brick.group_scale(even), parts.x));
      parts.y = fmaf(inputs.y, brick.group_offset(odd),
                     fmaf(inputs.x, brick.group_offset(even), parts.y));
    } else {
      float codes = products.x + products.y * kOfOdd;
      if constexpr (Brick::kHasZero) codes += zero * (inputs.x + inputs.y);
      if constexpr (Brick::kGroup == 0) {
        parts = {codes, inputs.x + inputs.y};
      } else {
        parts = {fmaf(codes, brick.group_scale(even), parts.x),
                 fmaf(inputs.x + inputs.y, brick.group_offset(even), parts.y)};
      }
    }
  }

  Fragment operands_[4];  // by pair of steps, for both bricks
  float2 inputs_[2] = {};
};

template <class T, int kPlanes, class Visit>
STRAIT_DEVICE void visit_product(FloatLayout<T, kPlanes>, int /*rows*/, Visit& visit) {
  visit(FloatProduct<T, kPlanes>{});
}
template <class Visit>
STRAIT_DEVICE void visit_product(Fp8Layout, int /*rows*/, Visit& visit) {
  visit(Fp8Product{});
}
template <Format kFormat, class Visit>
STRAIT_DEVICE void visit_product(BrickLayout<kFormat>, int rows, Visit& visit) {
  rows == 1 ? visit(LoneBrickProduct<kFormat>{}) : visit(BrickProduct<kFormat>{});
}

template <class Visit>
STRAIT_DEVICE void with_product(const WeightView& matrix, int rows, Visit visit) {
  with_layout(matrix, [&](auto layout) { visit_product(layout, rows, visit); });
}

}  // namespace strait::cuda::short_product
