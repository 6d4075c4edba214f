#pragma once

#include "backend/cuda/device/bit_tricks.cuh"
#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/device/kv_pages.cuh"

// How a page's worth of one head's keys or values becomes a *tile* of kPanels panels of bf16 in
// shared memory.
namespace strait::cuda {

static_assert(kPageTokens == 64, "a page is one panel high");

// A thread's 16-byte runs of a page's keys or values in FP8, which become two pieces each:
// visit(token, first element, offset of the first piece in the tile).
template <int kPanels, class Visit>
STRAIT_DEVICE void for_each_fp8_run(Visit visit) {
  constexpr int kRuns = 4 * kPanels;
  const int run = threadIdx.x % kRuns;
#pragma unroll 4
  for (int token = threadIdx.x / kRuns; token < kPageTokens; token += blockDim.x / kRuns) {
    visit(token, 16 * run, panel_piece(run / 4 * kPanelBytes, token, run % 4 * 2));
  }
}

// What lies past `tokens` may be anything, and even a weight of 0 would let a NaN through.
// token_at(i) is asked only for tokens that exist.
template <int kPanels, class TokenAt>
STRAIT_DEVICE void fetch_tile(const KvPages& cache, Shared tile, int tokens, TokenAt token_at) {
  const int size = cache.head_size;
  if (!cache.fp8) {
    return fetch_panels<kPanels>(tile, tokens, size, threadIdx.x, blockDim.x, [&](int token) {
      return reinterpret_cast<const Act*>(token_at(token));
    });
  }
  for_each_fp8_run<kPanels>([&](int token, int first, int offset) {
    copy_async(tile + offset, token_at(token < tokens ? token : 0) + first,
               token < tokens && first < size);
  });
}

template <int kPanels>
STRAIT_DEVICE void widen_in_place(std::byte* tile) {
  for_each_fp8_run<kPanels>([&](int, int, int offset) {
    const auto widen = [](uint32_t first, uint32_t second) {
      return uint4{widen_fp8(first, kLowBytes), widen_fp8(first, kHighBytes),
                   widen_fp8(second, kLowBytes), widen_fp8(second, kHighBytes)};
    };
    const uint4 codes = *reinterpret_cast<const uint4*>(tile + offset);
    *reinterpret_cast<uint4*>(tile + offset) = widen(codes.x, codes.y);
    *reinterpret_cast<uint4*>(tile + (offset ^ 16)) = widen(codes.z, codes.w);
  });
}

// The copy engine brings a whole page, so the block clears what fetch_tile() would have.
template <int kPanels>
STRAIT_DEVICE void clear_past(std::byte* tile, int tokens) {
  for (int token = tokens + threadIdx.x / 8; token < kPageTokens; token += blockDim.x / 8) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      *reinterpret_cast<uint4*>(tile +
                                panel_piece(panel * kPanelBytes, token, threadIdx.x % 8)) = {};
  }
}

}  // namespace strait::cuda
