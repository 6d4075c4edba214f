#pragma once

#include <bit>

#include "backend/cuda/device/bit_tricks.cuh"
#include "backend/cuda/router.h"

namespace strait::cuda {

// The high halves of sort_key(), for two bf16 at once.
STRAIT_DEVICE uint32_t sort_keys(uint32_t pair) {
  pair = fma_pairs(pair, twice_two_to(0), 0);  // makes 0 of -0
  constexpr uint32_t kSignsAsBytes = 0xBB99;
  return pair ^ (permute(pair, 0, kSignsAsBytes) | 0x80008000);
}

// A bid is a bf16 logit above the complement of its expert, so the largest is the first choice.
STRAIT_DEVICE int expert_of(uint32_t bid) { return ~bid & 0xFFFF; }
STRAIT_DEVICE float logit_of(uint32_t bid) {
  return __uint_as_float(__float_as_uint(from_sort_key(bid)) & 0xFFFF0000);
}

// Largest first, by Batcher's network.
template <int kCount>
STRAIT_DEVICE void sort(uint32_t (&bids)[kCount]) {
  constexpr int kBits = std::countr_zero<unsigned>(kCount);
#pragma unroll
  for (int level = 0; level < kBits; ++level) {
#pragma unroll
    for (int shift = kBits - 1; shift >= 0; --shift) {
      const int distance = 1 << shift;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool in_one_run = i >> (level + 1) == (i + distance) >> (level + 1);
        if (shift > level || !in_one_run || ((i & distance) == 0) != (shift == level)) continue;
        const uint32_t lower = min(bids[i], bids[(i + distance) % kCount]);
        bids[i] = max(bids[i], bids[(i + distance) % kCount]);
        bids[(i + distance) % kCount] = lower;
      }
    }
  }
}

template <int kPieces>
STRAIT_DEVICE uint32_t choose_among(const Act* logits, int experts, int chosen) {
  constexpr int kEach = kPieces * kPiece;
  uint32_t bids[kEach];
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    const int first = (piece * kWarp + lane_id()) * kPiece;
    const uint4 bits =
        __ldcg(reinterpret_cast<const uint4*>(logits + min(first, (experts - 1) & -kPiece)));
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      const uint32_t both = sort_keys(pairs[i / 2]);
      const int expert = first + i;
      bids[piece * kPiece + i] = expert < experts ? (both << 16) + 0xFFFF - expert : 0;
      bids[piece * kPiece + i + 1] = expert + 1 < experts ? (both | 0xFFFF) - (expert + 1) : 0;
    }
  }
  sort(bids);
  uint32_t mine = 0;
#pragma unroll 2
  for (int choice = 0; choice < chosen; ++choice) {
    const uint32_t best = __reduce_max_sync(kAllLanes, bids[0]);
    if (lane_id() == choice) mine = best;
    const bool taken = bids[0] == best;
#pragma unroll
    for (int i = 0; i < kEach; ++i) bids[i] = !taken ? bids[i] : i + 1 < kEach ? bids[i + 1] : 0;
  }
  return mine;
}

// One warp routes one row. Lane j gets the bid of choice j.
STRAIT_DEVICE uint32_t choose_experts(const Act* logits, int experts, int chosen) {
  static_assert(kCudaMaxExperts == 2 * kWarp * kPiece);
  return experts <= kWarp * kPiece ? choose_among<1>(logits, experts, chosen)
                                   : choose_among<2>(logits, experts, chosen);
}

// Of each lane's choice.
STRAIT_DEVICE float weight_of(const Router& router, int row, uint32_t bid) {
  const float top = logit_of(__shfl_sync(kAllLanes, bid, 0));
  const float weight = lane_id() < router.experts.width ? __expf(logit_of(bid) - top) : 0;
  float sum = weight;
  if (!router.renormalise) {
    sum = 0;
#pragma unroll 1
    for (int i = lane_id(); i < router.logits.width; i += kWarp)
      sum += __expf(static_cast<float>(router.logits[row][i]) - top);
  }
  return __fdividef(weight, reduce_lanes(sum, Sum{}));
}

STRAIT_DEVICE void store_routes(const Router& router, int row, uint32_t bid) {
  const float weight = weight_of(router, row, bid);
  if (lane_id() >= router.experts.width) return;
  router.experts[row][lane_id()] = expert_of(bid);
  router.weights[row][lane_id()] = weight;
}

}  // namespace strait::cuda
