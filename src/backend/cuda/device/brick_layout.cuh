#pragma once

#include "backend/cuda/device/brick.cuh"
#include "backend/cuda/device/staged_rows.cuh"
#include "backend/cuda/device/tiling.cuh"

namespace strait::cuda {

// Bricks: a stage is kAcross of the tile's upper bricks and then as many of its lower ones.
template <Format kFormat, int kAcross = 1>
struct BrickLayout {
  using Share = BrickShare<kFormat>;
  static constexpr int kPlanes = 1;
  static constexpr int kColumns = kAcross * Bricks::kColumns;
  static constexpr int kHalfBytes = kAcross * Share::kBytes;
  static constexpr int kStageBytes = 2 * kHalfBytes;
  static constexpr bool kHasLoneRow = true;
  static constexpr bool kTakesHalves = false;

  STRAIT_DEVICE static const std::byte* brick(const WeightView& matrix, unsigned row, int chunk) {
    const unsigned index =
        row / Bricks::kRows * ceil_div<unsigned>(matrix.columns, kColumns) + chunk;
    return matrix.data + uint64_t{index} * kHalfBytes;
  }

  // Half of the warp copies each half of the stage.
  class Source {
   public:
    Source() = default;

    STRAIT_DEVICE Source(const WeightView& matrix, TileRows tile, int chunk)
        : next_(brick(matrix, lane_id() < 16 ? tile.upper : tile.lower, chunk) + in_half()) {}

    template <class Copy>
    STRAIT_DEVICE void fetch(const WeightView&, Shared stage, Copy copy) const {
      const Shared lane_target = stage + lane_id() / 16 * kHalfBytes + in_half();
#pragma unroll
      for (int at = 0; at < kHalfBytes; at += 256) {
        if (at + 256 <= kHalfBytes || at + in_half() < kHalfBytes)
          copy(lane_target + at, next_ + at, true);
      }
    }

    STRAIT_DEVICE void advance(const WeightView&, int chunks) { next_ += chunks * kHalfBytes; }

   private:
    STRAIT_DEVICE static int in_half() { return lane_id() % 16 * 16; }

    const std::byte* next_;
  };

  // The tensor cores take the codes, and each run's scale multiplies its sum.
  STRAIT_DEVICE static void dot(const std::byte* stage, StagedRows x, float (&sums)[2][4]) {
#pragma unroll 1
    for (int brick = 0; brick < kAcross; ++brick) {
      dot_bricks(stage + brick * Share::kBytes, x.from(brick * Bricks::kColumns), sums[0]);
    }
  }

  // The same for one row, in far fewer instructions: the codes stay tiny, and a lane scales only
  // the two steps whose sums it holds. sums[0] takes the codes' part and sums[1] that of the
  // offsets.
  STRAIT_DEVICE static void dot_lone_row(const std::byte* stage, const LoneRow& x,
                                         float (&sums)[2][4]) {
    float inputs[kAcross][4] = {};
    if constexpr (Share::kHasZero || Share::kHasOffsets) x.add_up_steps(inputs);
    // The codes' part and the offsets', before the block's scales.
    float2 of_block[2] = {};
#pragma unroll
    for (int brick = 0; brick < kAcross; ++brick) {
      const std::byte* upper = stage + brick * Share::kBytes;
      const Share halves[] = {Share(upper), Share(upper + kHalfBytes)};
      float products[2][4] = {};
      x.multiply(brick, products, [&](int step) -> Fragment {
        return {halves[0].tiny_pair(2 * step), halves[1].tiny_pair(2 * step),
                halves[0].tiny_pair(2 * step + 1), halves[1].tiny_pair(2 * step + 1)};
      });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scale_steps(halves[half], {products[0][2 * half], products[1][2 * half + 1]},
                    {inputs[brick][0], inputs[brick][1]}, of_block[half]);
        if (Share::kSharesBlocks && brick + 1 < kAcross) continue;
        const float2 parts = std::exchange(of_block[half], float2{});
        sums[0][half] += parts.x * halves[half].block_scale(32 * quad_lane());
        if constexpr (Share::kHasOffsets)
          sums[1][half] += parts.y * halves[half].block_offset(32 * quad_lane());
      }
    }
  }

  // The tile's products for rows quad() and quad() + 8.
  STRAIT_DEVICE static float2 finish_lone_row(const float (&sums)[2][4]) {
    constexpr float kOfTiny = 0x1p69F;
    static_assert(kOfTiny * LoneRow::kFactor == 0x1p133);
    const float of_codes = kOfTiny / static_cast<float>(1 << Share::order().lift(2 * quad_lane()));
    const auto total = [&](int half) {
      float sum = sums[0][half] * of_codes;
      if constexpr (Share::kHasOffsets) sum += sums[1][half] * (kOfTiny / LoneRow::kSumUnit);
      return reduce_lanes<4>(sum, Sum{});
    };
    return {total(0), total(1)};
  }

  STRAIT_DEVICE static void decode(const std::byte* stage, int strip, Strip (&planes)[1]) {
    static_assert(kAcross == 1);
    const Share halves[] = {Share(stage), Share(stage + kHalfBytes)};
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        planes[0].at[step].at[i] = halves[i % 2].weights(8 * strip + 2 * step + i / 2);
    }
  }

 private:
  STRAIT_DEVICE static void dot_bricks(const std::byte* upper, StagedRows x, float (&sums)[4]) {
    const Share halves[] = {Share(upper), Share(upper + kHalfBytes)};
#pragma unroll
    for (int column = 0; column < Bricks::kColumns; column += Share::kScaleColumns) {
      float products[4] = {};
      float inputs[4] = {};
#pragma unroll
      for (int step = column / 16; step < (column + Share::kScaleColumns) / 16; ++step) {
        x.multiply(products,
                   {halves[0].pair(2 * step), halves[1].pair(2 * step),
                    halves[0].pair(2 * step + 1), halves[1].pair(2 * step + 1)},
                   step);
        if constexpr (Share::kHasOffsets) x.multiply(inputs, filled_with(twice_two_to(0)), step);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] += products[i] * halves[i / 2].pair_scale(column);
        if constexpr (Share::kHasOffsets) sums[i] += inputs[i] * halves[i / 2].offset(column);
      }
    }
  }

  // For one weight row, and the lane's even and odd step. The even step's lift stays in.
  STRAIT_DEVICE static void scale_steps(const Share& share, float2 products, float2 inputs,
                                        float2& parts) {
    constexpr int kEvenLift = Share::order().lift(0);
    constexpr float kOfOdd = 1.0F / (1 << (Share::order().lift(1) - kEvenLift));
    static_assert(!Share::kHasZero || Share::order().lift(2) == 0);
    const unsigned even = 32 * quad_lane();
    const unsigned odd = even + 16;
    const float zero = share.zero(even) / -LoneRow::kSumUnit;
    if constexpr (Share::kScaleColumns == 16) {
      products.y *= kOfOdd;
      if constexpr (Share::kHasZero) {
        products = {products.x + zero * inputs.x, products.y + zero * inputs.y};
      }
      parts.x = fmaf(products.y, share.group_scale(odd),
                     fmaf(products.x, share.group_scale(even), parts.x));
      parts.y = fmaf(inputs.y, share.group_offset(odd),
                     fmaf(inputs.x, share.group_offset(even), parts.y));
    } else {
      float codes = products.x + products.y * kOfOdd;
      if constexpr (Share::kHasZero) codes += zero * (inputs.x + inputs.y);
      if constexpr (Share::kGroup == 0) {
        parts = {codes, inputs.x + inputs.y};
      } else {
        parts = {fmaf(codes, share.group_scale(even), parts.x),
                 fmaf(inputs.x + inputs.y, share.group_offset(even), parts.y)};
      }
    }
  }
};

}  // namespace strait::cuda
