#pragma once

#include "backend/cuda/device/direct_ring.cuh"
#include "backend/cuda/device/weight_layouts.cuh"

// How the warps that multiply take a tile's chunks from the ring, for each kind of weights.
namespace strait::cuda::direct {

// A warpgroup's sums: its panel of each half's weight rows, by two panels of activation rows.
using Sums = Accumulator[2][2];

// The row of a half that a lane's sums at[..][0] belong to.
STRAIT_DEVICE int feature_of(int warp) { return 16 * warp + quad(); }

STRAIT_DEVICE float2 load_pair_now(const float2* source) {
  float2 pair;
  asm volatile("ld.volatile.shared.v2.f32 {%0,%1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(shared_address(source))
               : "memory");
  return pair;
}

// Both scales join a chunk's FP8 sums as they are added in f32.
template <int kColumns, int kEarly>
STRAIT_DEVICE void add_scaled(Accumulator (&sums)[2], const Accumulator (&chunk)[2],
                              float2 weight_scales, const float2 (&early)[kEarly],
                              const float2* x_scales) {
#pragma unroll
  for (int block = 0; block < kColumns / 8; ++block) {
    const float2 pair = block < kEarly ? early[block % kEarly] : x_scales[4 * block];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[block / 8].at[block % 8][i] += chunk[block / 8].at[block % 8][i] *
                                          (i < 2 ? weight_scales.x : weight_scales.y) *
                                          (i % 2 == 0 ? pair.x : pair.y);
    }
  }
}

// A half without weights gets sums that nobody reads.
template <int kColumns, bool kFp8>
STRAIT_DEVICE void accumulate(const Arguments& a, Sums& sums, int chunks, int warp, Turn& turn) {
  // Narrow tiles leave registers for both halves at once.
  constexpr int kAtOnce = kColumns <= 64 ? 2 : 1;
  Accumulator chunk[kAtOnce][2];
#pragma unroll 1
  for (; chunks > 0; --chunks, turn.advance()) {
    const Shared stage = await_stage(turn);
    const auto multiply_half = [&](int half, Accumulator(&target)[2]) {
      multiply_columns<kColumns, kFp8>(
          target, stage + half * kPlainHalfBytes + warp / 4 * kPanelBytes, stage + a.x_at);
    };
    if constexpr (kFp8) {
#pragma unroll
      for (int first = 0; first < 2; first += kAtOnce) {
        // Loads are slow while products read shared memory, so as many as registers allow go first.
        float2 weight_scales[kAtOnce];
        float2 early[kColumns < 128 ? kColumns / 8 : 6];
        const auto* x_scales = pointer_to<float2>(stage + kXScalesAt) + quad_lane();
        begin_products();
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          multiply_half(first + i, chunk[i]);
          end_products();
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const float* mine = pointer_to<float>(stage + kWeightScalesAt) + (first + i) * kHalfRows +
                              feature_of(warp);
          weight_scales[i] = {mine[0], mine[8]};
        }
#pragma unroll
        for (int i = 0; i < std::size(early); ++i) early[i] = load_pair_now(x_scales + 4 * i);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          i + 1 < kAtOnce ? await_products<1>() : await_products();
          settle(chunk[i][0]);
          if (kColumns > 64) settle(chunk[i][1]);
          add_scaled<kColumns>(sums[first + i], chunk[i], weight_scales[i], early, x_scales);
        }
      }
    } else {
      run_products(
          [&] {
            multiply_half(0, sums[0]);
            multiply_half(1, sums[1]);
          },
          Idle{}, sums[0], sums[1]);
    }
    turn.release();
  }
}

// All widths share the code that decodes, which is long and differs for each format.
template <class Layout>
STRAIT_DEVICE void accumulate_bricks(const Arguments& a, Sums& sums, int rows, int chunks, int warp,
                                     Turn& turn) {
#pragma unroll 1
  for (; chunks > 0; --chunks, turn.advance()) {
    const Shared stage = await_stage(turn);
    Strip weights[2][2][1];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int sixteen = i / 2 * kHalfRows / 16 + warp;
      Layout::decode(pointer_to<std::byte>(stage + sixteen * Layout::kStageBytes), i % 2,
                     weights[i / 2][i % 2]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i / 2][i % 2][0].settle();
    with_width(rows, [&](auto width) {
      const auto multiply = [&] {
#pragma unroll
        for (int step = 0; step < 2 * kPanelSteps; ++step) {
          const int strip = step / kPanelSteps;
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            multiply_columns<width>(sums[half], weights[half][strip][0].at[step % kPanelSteps],
                                    stage + a.x_at + strip * a.strip_bytes, step % kPanelSteps);
          }
        }
      };
      run_products(multiply, Idle{}, sums[0], sums[1]);
    });
    turn.release();
  }
}

STRAIT_DEVICE void accumulate_tile(const Arguments& a, const Tile& tile, Sums& sums, int warp,
                                   Turn& turn) {
  const Product& p = a.products[tile.product];
  const int rows = tile.rows.count;
  const int chunks = tile.end_chunk - tile.first_chunk;
  if (p.x_scales) {
    with_width(rows, [&](auto width) { accumulate<width, true>(a, sums, chunks, warp, turn); });
  } else if (p.matrix.is_bricks()) {
    with_bricks(p.matrix, [&]<class Layout>(Layout) {
      accumulate_bricks<Layout>(a, sums, rows, chunks, warp, turn);
    });
  } else {
    with_width(rows, [&](auto width) { accumulate<width, false>(a, sums, chunks, warp, turn); });
  }
}

}  // namespace strait::cuda::direct
