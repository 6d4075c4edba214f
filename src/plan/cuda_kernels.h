#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "plan/schedule.h"

namespace strait {

// Steps of up to this many rows put them on the narrow axis of one MMA, and are bound by memory.
inline constexpr int kCudaFewRows = 8;

// A step runs as one of 1, 2, ... 8, 12, 16, 24, 32, 48, 64, ... rows.
inline int next_cuda_bucket(int rows) {
  if (rows < kCudaFewRows) return rows + 1;
  return rows + static_cast<int>(std::bit_floor<unsigned>(rows)) / 2;
}

// What the kernels are compiled for.
inline constexpr int kCudaMaxHeadSize = 256;
inline constexpr int kCudaMaxDeltaSize = 128;
inline constexpr int kCudaMaxTaps = 4;
inline constexpr int kCudaMaxExperts = 512;
inline constexpr int kCudaMaxChosen = 15;
inline constexpr int kCudaMaxSegments = 4;
inline constexpr int kCudaMaxHidden = 8192;
inline constexpr int kCudaMaxStreams = 8;
inline constexpr int kCudaMaxIndexerSize = 128;
inline constexpr int kCudaMaxIndexerWidth = 768;  // all heads, each rounded up to 32
inline constexpr int kCudaMaxChosenBlocks = 2048;
inline constexpr int kCudaMaxVocabulary = 1 << 19;

// The largest hyper-connection whose weights read_streams holds on the chip. A warp holds 16 rows
// of kCudaHeldColumns, which is also the highest rank.
inline constexpr int kCudaHeldStreams = 4;
inline constexpr int kCudaHeldColumns = 320;
inline constexpr int kCudaHeldWidth = 8 * kCudaHeldColumns;

// A product takes this many columns of a float matrix at a time.
inline constexpr int kCudaFloatColumns = 64;

// A product of many rows takes this many at a time.
inline constexpr int kCudaTileRows = 128;

// The most such tiles that the experts have.
constexpr int cuda_expert_tiles(int routes, int experts) {
  return std::min(routes, routes / kCudaTileRows + experts);
}

// At most so many blocks share the routing of a step.
inline constexpr int kCudaRoutingBlocks = 64;

// Matrices have zero rows added up to a multiple of this.
inline constexpr int kCudaRowAlignment = 16;

// The sampler summarises logits in groups of this many.
inline constexpr int kCudaLogitGroup = 256;

// Chooses the GPU's kernels. It fills in each program's max_rows and launches.
std::vector<Program> choose_cuda_kernels(Plan& plan, const ScheduleOptions& options);

int cuda_padded_rows(const Weight& weight);
int64_t cuda_weight_bytes(const Weight& weight);

}  // namespace strait
