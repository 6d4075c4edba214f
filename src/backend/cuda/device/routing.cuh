#pragma once

#include "backend/cuda/device/bit_tricks.cuh"
#include "backend/cuda/router.h"

namespace strait::cuda {

// The high halves of sort_key(), for two bf16 at once.
STRAIT_DEVICE uint32_t sort_keys(uint32_t pair) {
  pair = fma_pairs(pair, twice_two_to(0), 0);  // makes 0 of -0
  constexpr uint32_t kSignsAsBytes = 0xBB99;
  return pair ^ (permute(pair, 0, kSignsAsBytes) | 0x80008000);
}

STRAIT_DEVICE float logit_of(uint32_t key) {
  return __uint_as_float(__float_as_uint(from_sort_key(key)) & 0xFFFF0000);
}

// One warp routes one row, and writes the result out if `store`. Lane j returns choice j.
STRAIT_DEVICE int route_row(const Router& router, int row, bool store) {
  const auto& [logits, experts, weights, renormalise] = router;
  constexpr int kEach = kCudaMaxExperts / kWarp;
  // A bf16 logit above the complement of its index: the largest key is the next choice.
  uint32_t keys[kEach];
  const auto first_of = [](int piece) { return (piece * kWarp + lane_id()) * kPiece; };
  uint4 pieces[kEach / kPiece];
#pragma unroll
  for (int i = 0; i < kEach / kPiece; ++i) {
    pieces[i] = *reinterpret_cast<const uint4*>(logits[row] +
                                                min(first_of(i), (logits.width - 1) & -kPiece));
  }
#pragma unroll
  for (int i = 0; i < kEach; i += 2) {
    const uint4& piece = pieces[i / kPiece];
    const uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
    const uint32_t both = sort_keys(pairs[i % kPiece / 2]);
    const int expert = first_of(i / kPiece) + i % kPiece;
    keys[i] = expert < logits.width ? (both << 16) + 0xFFFF - expert : 0;
    keys[i + 1] = expert + 1 < logits.width ? (both | 0xFFFF) - (expert + 1) : 0;
  }

  uint32_t mine = 0;
  uint32_t last = 0;
  for (int choice = 0; choice < experts.width; ++choice) {
    // Unsigned wrap-around sends the keys from `last` up to the bottom.
    uint32_t best[2] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) best[i % 2] = max(best[i % 2], keys[i] - last);
    last += __reduce_max_sync(kAllLanes, max(best[0], best[1]));
    if (lane_id() == choice) mine = last;
  }
  const int expert = 0xFFFF - (mine & 0xFFFF);
  if (!store) return expert;

  const bool chosen = lane_id() < experts.width;
  const float top = logit_of(__shfl_sync(kAllLanes, mine, 0));
  const float weight = chosen ? __expf(logit_of(mine) - top) : 0;
  float sum = weight;
  if (!renormalise) {
    sum = 0;
#pragma unroll
    for (const uint32_t key : keys) sum += key == 0 ? 0 : __expf(logit_of(key) - top);
  }
  sum = reduce_lanes(sum, Sum{});
  if (chosen) {
    experts[row][lane_id()] = expert;
    weights[row][lane_id()] = weight / sum;
  }
  return expert;
}

}  // namespace strait::cuda
