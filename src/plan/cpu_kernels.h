#pragma once

#include <algorithm>
#include <vector>

#include "plan/schedule.h"

namespace strait {

// Chooses the CPU's kernels. It fills in each program's max_rows and launches.
std::vector<Program> choose_cpu_kernels(Plan& plan, const ScheduleOptions& options);

// The size of a weight as the CPU's kernels lay it out.
int64_t cpu_weight_bytes(const Weight& weight);

// The blocking that the kernels and their scratch buffers agree on.
namespace cpu {

// A matrix is stored as panels of this many rows, each of which gives one column of a product.
inline constexpr int kPanelWidth = op::kColumnAlignment;

// A task multiplies at most kBlockRows rows by kTaskPanels panels, kBlockDepth terms at a time.
inline constexpr int kBlockRows = 96;
inline constexpr int kBlockDepth = 256;
inline constexpr int kTaskPanels = 16;

// The strides of a thread's operands and sums. The extra elements spread rows over the cache's
// sets, and make room for a panel that is only partly a task's own.
inline constexpr int kOperandStride = kBlockDepth + 16;
inline constexpr int kSumStride = (kTaskPanels + 1) * kPanelWidth;

// Rows of operands that a thread keeps: a block of one depth, or a few rows of every depth.
inline constexpr int kOperandRows = 128;

// A quantised matrix goes in steps of this many terms. An int8 input has two scales and six sums
// for each step.
inline constexpr int kStepTerms = 32;
inline constexpr int kInputScaleFloats = 8;

// The room for a row of that input. An odd number of lines spreads rows over the cache's sets.
constexpr int64_t input_steps(int64_t columns) {
  return 2 * (ceil_div<int64_t>(columns, 2 * kStepTerms) | 1);
}

// A thread's room for the part of a quantised matrix that it has unpacked.
inline constexpr int kWeightTileFloats = kPanelWidth * kBlockDepth;

// Under bf16 activations, a matrix of such a format multiplies its input rounded to int8.
constexpr bool has_integer_codes(Format format) {
  return format != Format::kFloat && !is_fp8(format);
}

// The columns of that input that share a scale. Beside 8-bit weights its rounding is the larger
// error, and so is made finer.
constexpr int input_block(Format format) {
  return layout_of(format).bits == 8 ? kStepTerms / 2 : kStepTerms;
}

// The GDN prepares this many rows at once, and takes at most this many columns of a state through
// them.
inline constexpr int kDeltaRows = 32;
inline constexpr int kDeltaColumns = 32;

// A thread's room for taking those rows as matrix products.
inline constexpr int kDeltaChunkFloats = 35 * 1024;

constexpr int delta_stride(const op::DeltaShape& shape) {
  return round_up(std::max(shape.key_size, shape.value_size), 16);
}

// A head's running attention: its weighted values, then the highest score and the weights' sum.
constexpr int attention_sum_stride(int head_size) { return round_up(head_size, kPanelWidth) + 16; }

// How many parts the contexts of a step's short sequences may be cut into, all together.
constexpr int max_context_parts(int threads, int kv_heads) {
  return ceil_div(4 * threads, kv_heads);
}

// The indexer scores this many rows in a task, and keeps the scores of a wave of rows at a time.
constexpr int indexer_task_rows(int heads) { return std::max(kBlockRows / 2 / heads, 1); }
constexpr int indexer_wave_rows(int heads, const ScheduleOptions& options) {
  return std::min(options.limits.rows, options.threads * indexer_task_rows(heads));
}

// A row's scores come in whole panels, and a vector of padding follows them.
constexpr int indexer_score_stride(int blocks) { return round_up(blocks, kPanelWidth) + 16; }

inline constexpr int kMaxNgramHeads = 512;

// Each output is sampled by one thread.
constexpr int sampling_threads(const ScheduleOptions& options) {
  return std::min(options.threads, options.limits.outputs);
}

}  // namespace cpu
}  // namespace strait
