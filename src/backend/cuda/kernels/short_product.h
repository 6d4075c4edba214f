#pragma once

#include "backend/cuda/mapped_matrix.h"
#include "backend/cuda/router.h"
#include "backend/cuda/tiling.h"

// Products of up to eight rows. The host works out all that it can, since each instruction of such
// a kernel is paid for in every layer.
//
// A block has one warp that copies weights into a ring, and kWarps that multiply. Each of those
// takes one *span* of a tile's columns at a time, and an *item* of the ring has a span for each.
// Where a row has few spans, the warps form teams that take different tiles, or different experts.
// A block goes through a *group* of items for each *step* along the columns, so a warp holds only
// one span of the input, in registers, however wide that is.
namespace strait::cuda::short_product {

inline constexpr int kWarpsShift = 3;
inline constexpr int kWarps = 1 << kWarpsShift;
inline constexpr int kThreads = (kWarps + 1) * 32;
inline constexpr int kMostStages = 8;

// A span is two bricks, or so many bytes of each row.
inline constexpr int kSpanBytes = 2 * kCudaChunkBytes;
inline constexpr int kMostSpanColumns = 256;
// In an item, after the codes of FP8 weights.
inline constexpr int kScalesAt = kWarps * 16 * kSpanBytes;
inline constexpr int kSpanScaleBytes = 2 * 16 * sizeof(float);
// A row of a warp's input in shared memory. The extra piece spreads the rows over the banks.
inline constexpr int kStagedRowBytes = kMostSpanColumns * sizeof(Act) + 16;
// A thread finishes two results, so a group has at most so many pairs of a tile and an input row.
inline constexpr int kMostResults = 4 * kWarps;

// A matrix and its input.
struct Part {
  WeightView matrix;
  Rows<Act> x;  // the inputs of several experts lie side by side
  Tiling tiling;
  int span_columns;
  int spans;        // of a row
  int half_bytes;   // of a span: those of eight rows
  int team_shift;   // so many warps, as a binary logarithm, share a row of one matrix...
  int tile_shift;   // ... and so many a tile of the result
  int experts;      // that are added up, or 1
  bool routed;      // the matrix has a group for each expert
  int stage_bytes;  // of an item
  int stages;
  int early_lead;  // the most items on their way while the ring first fills...
  int lead;        // ... and later
  int group_items;
  int first_block;
  int blocks;  // of a job
  int column;  // of its first result
  WeightView bias;
};

// How the blocks learn the experts.
enum class Routes : uint8_t { kNone, kFromLogits, kStored };

// Either each part has its own blocks, or they go through all parts and add them up. In a product
// with experts, the blocks are shared out among *jobs*: the routes, or the rows of a sum.
struct Arguments {
  int blocks;
  int part_count;
  bool adds_parts;
  bool early;  // see Call::may_let_next_start_early()
  Routes routes;
  bool rounds_gates;  // before the SwiGlu
  int jobs_a_row;
  int rows;        // of a job
  int rows_shift;  // the binary logarithm, rounded up
  int partials_at;
  int staging_at;
  const StepTables::Output* selection;  // or null to take the rows in order
  NormView norm;
  Rows<Act> normed;
  Rows<Act> hidden;    // of a SwiGlu on the gated tiles
  Rows<Act> residual;  // of an Add, whose result is then `out`
  Rows<Act> out;
  Rows<float> logits;  // in place of `out`
  Router router;
  Rows<Act> shared_gate;  // weighs the second of two parts that are added up
  int routed_rows;
  Part parts[kCudaMaxSegments];
  CUtensorMap maps[kCudaMaxSegments];

  // Of an item's sums, for each warp, row of half a tile and input row.
  STRAIT_PORTABLE int partial_rows() const { return rows_shift > 0 ? 1 << rows_shift : 2; }
  STRAIT_PORTABLE int partial_bytes() const { return kWarps * 8 * partial_rows() * sizeof(float2); }
};

void start(const Call& call, const Arguments& arguments, int shared_bytes);

}  // namespace strait::cuda::short_product
