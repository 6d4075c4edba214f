#pragma once

#include "backend/cuda/device/brick.cuh"
#include "backend/cuda/device/staged_rows.cuh"
#include "backend/cuda/device/tiling.cuh"

namespace strait::cuda {

// Bricks: a stage is the tile's upper brick and then its lower one.
template <Format kFormat>
struct BrickLayout {
  using Share = BrickShare<kFormat>;
  static constexpr int kPlanes = 1;
  static constexpr int kColumns = Bricks::kColumns;
  static constexpr int kStageBytes = 2 * Share::kBytes;
  static constexpr bool kHasLoneRow = Share::kHasBias || Share::kScaleColumns < kColumns;

  STRAIT_DEVICE static const std::byte* brick(const WeightView& matrix, unsigned row, int chunk) {
    const unsigned index =
        row / Bricks::kRows * ceil_div<unsigned>(matrix.columns, kColumns) + chunk;
    return matrix.data + uint64_t{index} * Share::kBytes;
  }

  // Half of the warp copies each brick.
  class Source {
   public:
    Source() = default;

    STRAIT_DEVICE Source(const WeightView& matrix, TileRows tile, int chunk)
        : next_(brick(matrix, lane_id() < 16 ? tile.upper : tile.lower, chunk) + in_brick()) {}

    STRAIT_DEVICE static int lane_offset() { return lane_id() / 16 * Share::kBytes + in_brick(); }

    template <class Copy>
    STRAIT_DEVICE void fetch(const WeightView&, Shared lane_target, Copy copy) const {
#pragma unroll
      for (int at = 0; at < Share::kBytes; at += 256) {
        if (at + 256 <= Share::kBytes || at + in_brick() < Share::kBytes)
          copy(lane_target + at, next_ + at, true);
      }
    }

    STRAIT_DEVICE void advance(const WeightView&, int chunks) { next_ += chunks * Share::kBytes; }

   private:
    STRAIT_DEVICE static int in_brick() { return lane_id() % 16 * 16; }

    const std::byte* next_;
  };

  // The tensor cores take the codes, and each run's scale multiplies its sum.
  STRAIT_DEVICE static void dot(const std::byte* stage, StagedRows x, float (&sums)[2][4]) {
    const Share halves[] = {Share(stage), Share(stage + Share::kBytes)};
#pragma unroll
    for (int column = 0; column < kColumns; column += Share::kScaleColumns) {
      float products[4] = {};
      float inputs[4] = {};
#pragma unroll
      for (int step = column / 16; step < (column + Share::kScaleColumns) / 16; ++step) {
        x.multiply(products,
                   {halves[0].pair(2 * step), halves[1].pair(2 * step),
                    halves[0].pair(2 * step + 1), halves[1].pair(2 * step + 1)},
                   step);
        if constexpr (Share::kHasOffsets) x.multiply(inputs, kOnes, step);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[0][i] += products[i] * halves[i / 2].scale(column);
        if constexpr (Share::kHasOffsets) sums[0][i] += inputs[i] * halves[i / 2].offset(column);
      }
    }
  }

  // The same for one row, in far fewer instructions: a lane scales only the two steps whose sums it
  // holds. sums[0][0] and sums[0][2] then still have to be added over the quad.
  STRAIT_DEVICE static void dot_lone_row(const std::byte* stage, StagedRows x, float (&sums)[2][4],
                                         Shared zeros) {
    const Share halves[] = {Share(stage), Share(stage + Share::kBytes)};
    const auto codes = [&](int half, int pair) {
      return Share::kHasBias ? halves[half].biased_pair(pair) : halves[half].pair(pair);
    };
    float products[4] = {};
    float inputs[4] = {};
    if constexpr (Share::kHasBias) x.add_up_steps(inputs);
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      x.multiply_apart(
          products,
          {codes(0, 2 * step), codes(1, 2 * step), codes(0, 2 * step + 1), codes(1, 2 * step + 1)},
          step, zeros);
    }
    constexpr bool kTwoScales = Share::kScaleColumns == 16;
#pragma unroll
    for (int i = 0; i < 4; i += kTwoScales ? 1 : 2) {
      const Share& half = halves[i / 2];
      const unsigned column = 32 * quad_lane() + 16 * (i % 2);
      const float input = kTwoScales ? inputs[i % 2] : inputs[0] + inputs[1];
      float product = kTwoScales ? products[i] : products[i] + products[i + 1];
      if constexpr (Share::kHasBias) product -= half.bias(column) * input;
      sums[0][i / 2 * 2] += product * half.scale(column);
      if constexpr (Share::kHasOffsets) sums[0][i / 2 * 2] += input * half.offset(column);
    }
  }

  STRAIT_DEVICE static void decode(const std::byte* stage, int strip, Strip (&planes)[1]) {
    const Share halves[] = {Share(stage), Share(stage + Share::kBytes)};
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        planes[0].at[step].at[i] = halves[i % 2].weights(8 * strip + 2 * step + i / 2);
    }
  }
};

}  // namespace strait::cuda
