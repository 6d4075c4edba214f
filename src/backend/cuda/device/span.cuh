#pragma once

#include "backend/cuda/device/weight_layouts.cuh"
#include "backend/cuda/kernels/short_product.h"

namespace strait::cuda::short_product {

// A warp's span of weights in shared memory, as the left operands of MMAs: a *step* of 16 columns
// at a time.
class Span {
  using Panel = RowMajor<1>;

 public:
  STRAIT_DEVICE Span(Shared upper, Shared lower, Shared scales)
      : upper_(upper),
        lower_(lower),
        blocks_(Panel::lane_address(upper, lower - upper)),
        scales_(scales + quad() * sizeof(float)) {}

  // By a multiple of 1,024 bytes.
  STRAIT_DEVICE Span moved(int bytes) const {
    Span span = *this;
    span.further_ += bytes;
    span.blocks_ += bytes;
    span.scales_ += bytes;
    return span;
  }

  // visit(step, weights). F16 and F32 come as sums of bf16 planes, which is exact.
  template <class T, int kPlanes, class Visit>
  STRAIT_DEVICE void for_each_float_step(Visit visit) const {
    if constexpr (kPlanes == 1) {
      for_each_block_run([&](int index, const Fragment& weights) { visit(index, weights); });
    } else {
#pragma unroll
      for (int step = 0; step < kSpanBytes / sizeof(T) / 16; ++step) {
        Fragment planes[kPlanes];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int byte = (16 * step + i / 2 * 8 + 2 * quad_lane()) * sizeof(T);
          const Shared chunk =
              (i % 2 == 0 ? upper_ : lower_) + further_ + byte / 128 * Panel::kHalfBytes;
          const T* pair = pointer_to<T>(Panel::address(chunk, quad(), byte % 128));
          split(pair[0], pair[1], planes, i);
        }
#pragma unroll
        for (const Fragment& plane : planes) visit(step, plane);
      }
    }
  }

  // The same with the codes as f16. Lane t of a quad has columns 4 t to 4 t + 3 of a step.
  template <class Visit>
  STRAIT_DEVICE void for_each_fp8_step(Visit visit) const {
    for_each_block_run([&](int index, const Fragment& codes) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 upper = fp8_to_halves(codes.at[2 * i]);
        const uint2 lower = fp8_to_halves(codes.at[2 * i + 1]);
        visit(2 * index + i, Fragment{upper.x, lower.x, upper.y, lower.y});
      }
    });
  }

  // Of the lane's two rows, in the first 128 columns and then in the second.
  STRAIT_DEVICE float4 fp8_scales() const {
    const float* scales = pointer_to<float>(scales_);
    return {scales[0], scales[8], scales[16], scales[24]};
  }

  template <Format kFormat>
  STRAIT_DEVICE BrickShare<kFormat> brick(int half, int index, unsigned lane) const {
    return BrickShare<kFormat>(
        pointer_to<std::byte>((half == 0 ? upper_ : lower_) + index * BrickShare<kFormat>::kBytes),
        lane, further_);
  }

 private:
  // visit(index, blocks) for each 32 bytes of the rows. The loads all go first.
  template <class Visit>
  STRAIT_DEVICE void for_each_block_run(Visit visit) const {
    Fragment runs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      runs[i] = load_blocks((blocks_ ^ i / 2 * 32) + i % 2 * Panel::kHalfBytes);
#pragma unroll
    for (int i = 0; i < 8; ++i) visit(i / 2 + i % 2 * 4, runs[i]);
  }

  Shared upper_;
  Shared lower_;
  int further_ = 0;  // than those two
  Shared blocks_;    // what the lane gives ldmatrix
  Shared scales_;
};

// The input of a brick's step is raised by 2^64, so that its products with the tiny codes are
// normal floats, and lowered by the step's lift. kOfTiny makes up for the rest of the codes'
// 2^-133.
inline constexpr float kOfTiny = 0x1p69F;

template <class Brick>
STRAIT_DEVICE uint4 raised_for_step(uint4 pairs, int step) {
  const uint32_t by = twice_two_to(64 - Brick::order().lift(step));
  return {fma_pairs(pairs.x, by), fma_pairs(pairs.y, by), fma_pairs(pairs.z, by),
          fma_pairs(pairs.w, by)};
}

// FP8 codes become f16 in one instruction, so their input does too. With the warp's largest element
// moved to 2^14, all those down to 2^-31 of it stay exact.
struct Halves {
  uint4 pairs;
  float unit;  // what the product of 1 and 1 stands for

  STRAIT_DEVICE explicit Halves(uint4 bits) {
    const int top = __reduce_max_sync(kAllLanes, __float_as_int(largest_of(bits)));
    const int exponent = max(top >> 23, 15) - 14;
    const float factor = __int_as_float((254 - exponent) << 23);
    const auto narrowed = [&](uint32_t pair) {
      const __half2 halves = __floats2half2_rn(unpack(pair).x * factor, unpack(pair).y * factor);
      return reinterpret_cast<const uint32_t&>(halves);
    };
    pairs = {narrowed(bits.x), narrowed(bits.y), narrowed(bits.z), narrowed(bits.w)};
    unit = __int_as_float(exponent << 23) * kFp8OfAHalf;
  }
};

}  // namespace strait::cuda::short_product
