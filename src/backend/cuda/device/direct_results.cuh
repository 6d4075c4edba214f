#pragma once

#include "backend/cuda/device/direct_sums.cuh"
#include "backend/cuda/device/narrow.cuh"

// How a tile's sums reach memory.
namespace strait::cuda::direct {

STRAIT_DEVICE void sync_multipliers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kMultipliers) : "memory");
}

// A projection's results are rounded before a SwiGlu takes them. An expert's are not.
STRAIT_DEVICE float gate(float by, float up, bool routed) {
  const float2 both = routed ? float2{by, up} : unpack(pack(by, up));
  return silu(both.x) * both.y;
}

// Turns the sums in shared memory, a pass at a time, so that each row is written in one run. A
// gated tile is half as wide, and two of its rows lie side by side there.
template <bool kGated>
STRAIT_DEVICE void write_whole(const Product& p, const Tile& tile, Sums& sums, int warp) {
  constexpr int kBlocksASquare = kGated ? 2 : 1;
  constexpr int kRows = kBlocksASquare * kRowsAPass;
  const int count = tile.rows.count;
  if constexpr (kGated) {
    const bool routed = p.routed;
#pragma unroll
    for (int block = 0; block < 16; ++block) {
      if (block % 2 == 0 && 8 * block >= count) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = sums[0][block / 8].at[block % 8][i];
        sum = gate(sum, sums[1][block / 8].at[block % 8][i], routed);
      }
    }
  }
  const Result out = p.out;
  const int feature = tile.first_feature + lane_id() % (kGated ? 16 : 32) * kPiece;
  const int end = feature < p.width ? count : 0;
  const Shared mine = shared_address(
      &memory()
           .results[lane_id() % 8][lane_id() / 16 * kHalfRows + 16 * warp + lane_id() / 8 % 2 * 8]);
#pragma unroll 1
  for (int first = 0; first < count; first += kRows) {
    if (first > 0) sync_multipliers();
#pragma unroll
    for (int block = 0; block < 16; block += kBlocksASquare) {
      if (8 * block / kRows * kRows != first) continue;
      const float (&left)[4] = sums[0][block / 8].at[block % 8];
      const float (&right)[4] = sums[kGated ? 0 : 1][block / 8].at[block % 8 + kBlocksASquare - 1];
      store_transposed(mine + 8 * block % kRows / kBlocksASquare * sizeof(memory().results[0]),
                       {pack(left[0], left[1]), pack(left[2], left[3]), pack(right[0], right[1]),
                        pack(right[2], right[3])});
    }
    sync_multipliers();
    uint4 pieces[kRowsAPass / 8];
    int routes[kRowsAPass / 8];
    const auto row_of = [&](int i) {
      return first + 8 * i * kBlocksASquare + warp + (kGated ? lane_id() / 16 * 8 : 0);
    };
#pragma unroll
    for (int i = 0; i < kRowsAPass / 8; ++i) {
      pieces[i] =
          *reinterpret_cast<const uint4*>(&memory().results[8 * i + warp][lane_id() * kPiece]);
      routes[i] = memory().routes[row_of(i)];
    }
#pragma unroll
    for (int i = 0; i < kRowsAPass / 8; ++i) {
      if constexpr (kGated) {
        store_whole_warp(out, routes[i], feature, pieces[i], row_of(i) < end);
      } else if (row_of(i) < end) {
        *reinterpret_cast<uint4*>(out.plain[routes[i]] + feature) = pieces[i];
      }
    }
  }
}

// Each block of the cluster adds up some of the rows, in a fixed order, with half a warp on half of
// a row. This tile is the block's only one, so the stages are free.
STRAIT_DEVICE void write_split(const Product& p, const Tile& tile, Sums& sums, int warp,
                               int splits) {
  auto* partials = reinterpret_cast<float (*)[kTileRows + 4]>(shared_memory() + kRingAt);
#pragma unroll
  for (int block = 0; block < 16; ++block) {
    if (8 * block >= tile.rows.count) break;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // The second halves of the pieces follow all the first ones, so that loads have no gaps.
      const int piece = i / 4 * (kHalfRows / kPiece) + 2 * warp + i / 2 % 2;
      partials[8 * block + 2 * quad_lane() + i % 2]
              [quad() / 4 * kHalfRows + 4 * piece + quad() % 4] =
                  sums[i / 4][block / 8].at[block % 8][i % 4];
    }
  }
  sync_cluster();
  const int column = lane_id() * kPiece;
#pragma unroll 1
  for (int row = blockIdx.x % splits + warp * splits; row < tile.rows.count; row += 8 * splits) {
    float4 parts[kMostSplits][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kMostSplits; ++i) {
      if (i / 2 >= splits) continue;
      parts[i / 2][i % 2] =
          load_from(i / 2, shared_address(&partials[row][i % 2 * kHalfRows + 4 * lane_id()]));
    }
    Piece sum{};
#pragma unroll
    for (const auto& [low, high] : parts) {
      const float terms[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      sum = Piece::of([&](int i) { return sum[i] + terms[i]; });
    }
    const int feature = tile.first_feature + column;
    if (p.gated) {
      sum = Piece::of(
          [&](int i) { return gate(sum[i], __shfl_down_sync(kAllLanes, sum[i], 16), false); });
      store_whole_warp(p.out, tile.rows.first + row, feature, sum.bits(),
                       feature < p.width && column < kHalfRows);
    } else if (feature < p.width) {
      sum.store(p.out.plain[tile.rows.first + row] + feature);
    }
  }
  meet_cluster();
}

STRAIT_DEVICE void write_logits(const Product& p, const Tile& tile, Sums& sums, int warp) {
  const int count = tile.rows.count;
  const int left = p.width - tile.first_feature - feature_of(warp);
  float* target =
      p.logits[tile.rows.first + 2 * quad_lane()] + tile.first_feature + feature_of(warp);
#pragma unroll
  for (int block = 0; block < 16; ++block, target += 8 * p.logits.stride) {
    if (8 * block >= count) break;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int further = i / 4 * kHalfRows + i / 2 % 2 * 8;
      if (further < left && 8 * block + 2 * quad_lane() + i % 2 < count)
        target[i % 2 * p.logits.stride + further] = sums[i / 4][block / 8].at[block % 8][i % 4];
    }
  }
}

}  // namespace strait::cuda::direct
