#pragma once

#include "backend/cuda/mapped_matrix.h"
#include "backend/cuda/ring.h"
#include "backend/cuda/router.h"
#include "backend/cuda/tiling.h"

// Products of up to eight rows. Each instruction between the kernel's wait and its last store is
// paid for in every layer, so the host works out all that it can.
//
// A block has one warp that copies weights into a ring, and kWarps that multiply. Each of those
// takes one *span* of a tile's columns at a time, and an *item* of the ring has a span for each.
// Where a row has few spans, the warps form teams that take different tiles. A block goes through a
// *group* of items for each *step* along the columns, so a warp holds only one span of the input,
// in registers, however wide that is.
namespace strait::cuda::short_product {

inline constexpr int kWarpsShift = 3;
inline constexpr int kWarps = 1 << kWarpsShift;
inline constexpr int kThreads = (kWarps + 1) * 32;

// A span is two bricks, or so many bytes of each row.
inline constexpr int kSpanBytes = 2 * kCudaChunkBytes;
inline constexpr int kMostSpanColumns = 256;
// In an item, after the codes of FP8 weights.
inline constexpr int kScalesAt = kWarps * 16 * kSpanBytes;
inline constexpr int kSpanScaleBytes = 2 * 16 * sizeof(float);
// A row of a warp's input in shared memory. The extra piece spreads the rows over the banks.
inline constexpr int kStagedRowBytes = kMostSpanColumns * sizeof(Act) + 16;
// A group has at most so many pairs of a tile and an input row. Eight threads finish each.
inline constexpr int kMostResults = 64;

// What a warp needs for a step. They are listed in shared memory, since registers are short.
struct alignas(16) Step {
  int first_column;
  int columns;   // 0 if the warp has no span
  float weight;  // of its sums
  int follows;   // whether the part has another step
};

// A matrix and its input. The inputs of several experts lie side by side, and their spans are
// numbered on.
struct alignas(64) Part {
  WeightView matrix;
  Rows<Act> x;
  Tiling tiling;
  int blocks;  // of a job
  int span_columns;
  int row_spans;
  int spans;           // of all experts that are added up
  int half_bytes;      // of a span: those of eight rows
  int stage_bytes;     // of an item
  int column;          // of its first result
  uint8_t team_shift;  // so many warps, as a binary logarithm, share a tile...
  uint8_t copy_shift;  // ... and so many a copy
  uint8_t group_items;
  uint8_t stages;
  uint8_t early_lead;  // the most items on their way while the ring first fills...
  uint8_t lead;        // ... and later
  bool routed;         // the matrix has a group for each expert
  bool has_bias;

  STRAIT_PORTABLE int steps() const { return ((spans - 1) >> team_shift) + 1; }
};

// Whether the router's logits come from the kernel before, or are older, or a kernel has already
// chosen the experts from them.
enum class Routes : uint8_t { kNone, kNew, kOld, kChosen };

// Either each part has its own blocks, or they go through all parts and add them up; only the last
// then needs the kernel before. In a product with experts, the blocks are shared out among *jobs*:
// the routes, or the rows of a sum.
struct Arguments {
  int first_blocks[kCudaMaxSegments];
  int blocks;
  int added_parts;
  int jobs_a_row;
  int rows;        // of a job
  int rows_shift;  // the binary logarithm, rounded up
  int staging_at;
  int steps_at;
  int partials_at;
  bool early;  // see Call::may_let_next_start_early()
  Routes routes;
  const StepTables::Output* selection;  // or null to take the rows in order
  const StepTables::Header* header;     // with Routes::kChosen
  NormView norm;
  Rows<Act> normed;
  Rows<Act> hidden;    // of a SwiGlu on the gated tiles
  Rows<Act> residual;  // of an Add, whose result is then `out`
  Rows<Act> out;
  Rows<float> logits;  // in place of `out`
  Router router;
  Rows<Act> shared_gate;  // weighs a part without experts that is added to one with
  Part parts[kCudaMaxSegments];
  WeightView biases[kCudaMaxSegments];
  CUtensorMap maps[kCudaMaxSegments];

  // Of an item's sums, for each warp, row of half a tile and input row.
  STRAIT_PORTABLE int partial_bytes() const { return kWarps * 8 * sizeof(float2) << rows_shift; }

  // With the norm's weights.
  STRAIT_PORTABLE int staged_rows() const {
    return rows + (norm.weight.data != nullptr ? size_of(norm.weight.dtype) / 2 : 0);
  }

  // A lone row is staged whole if it has a norm. Several are staged a span at a time.
  int staging_bytes() const {
    return rows > 1 ? kWarps * staged_rows() * kStagedRowBytes : norm.weight.columns * sizeof(Act);
  }
};

void start(const Call& call, const Arguments& a, int shared_bytes);

}  // namespace strait::cuda::short_product
