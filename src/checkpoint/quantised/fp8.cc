#include <algorithm>

#include "checkpoint/quantised/module.h"

namespace strait {
namespace {

constexpr int kBlock = layout_of(Format::kFp8Block).block;

// A table of scales, each for `rows` x `columns` weights.
struct ScaleGrid {
  RawTensor tensor;
  int64_t rows;
  int64_t columns;
};

void decode(const RawTensor& weight, const ScaleGrid& grid, const CodedRows& rows) {
  const int64_t columns = rows.columns;
  const std::vector<uint8_t> codes = read_bytes(weight, rows.first * columns, rows.count * columns);
  uint8_t largest = 0;
  const uint8_t* const all = codes.data();
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < rows.count * columns; ++i) {
    const uint8_t magnitude = all[i] & 0x7F;
    largest = magnitude > largest ? magnitude : largest;
  }
  if (largest == 0x7F) reject(weight, "holds a weight that is not finite");

  const int64_t across = ceil_div(columns, grid.columns);
  const int64_t top = rows.first / grid.rows;
  const int64_t bottom = (rows.first + rows.count - 1) / grid.rows;
  const std::vector<float> scales =
      read_scales(grid.tensor, top * across, (bottom - top + 1) * across);
  for (int i = 0; i < rows.count; ++i) {
    const CodedRow row = rows[i];
    const float* own = &scales[((rows.first + i) / grid.rows - top) * across];
    if (rows.layout.row_scale) *row.row_scale = *own;
    for (int block = 0; block < row.blocks; ++block) {
      row.block_scales[block] = own[int64_t{block} * kBlock / grid.columns];
    }
    std::copy_n(&codes[i * columns], columns, row.codes);
  }
}

}  // namespace

QuantisedMatrix open_fp8(StoredModule& module) {
  const RawTensor weight = module.take_matrix("weight", {"F8_E4M3"});
  const int64_t rows = weight.shape()[0];
  const int64_t columns = weight.shape()[1];
  const Rule* rule = module.rule(Codes::kE4M3);
  const bool said_blocks = rule && rule->format == Format::kFp8Block;

  // Despite its name, Qwen's scale multiplies as the others do.
  const bool qwen = module.has("weight_scale_inv") || (said_blocks && !module.has("weight_scale"));
  ScaleGrid grid{module.take_floats(qwen ? "weight_scale_inv" : "weight_scale"), 1, columns};
  const std::vector<int64_t>& shape = grid.tensor.shape();
  const bool by_row = shape == std::vector{rows} || shape == std::vector<int64_t>{rows, 1};

  Format format = Format::kFp8;
  if (said_blocks || (!by_row && !is_scalar(grid.tensor) && shape.size() > 1 && (qwen || !rule))) {
    format = Format::kFp8Block;
    grid.rows = said_blocks ? rule->group_rows : kBlock;
    grid.columns = said_blocks ? rule->group : kBlock;
    const int64_t down = ceil_div(rows, grid.rows);
    const int64_t across = ceil_div(columns, grid.columns);
    // ModelOpt keeps the axes along which it reduced.
    if (shape != std::vector<int64_t>{down, 1, across, 1})
      require_shape(grid.tensor, {down, across});
  } else if (is_scalar(grid.tensor)) {
    grid.rows = rows;
  } else if (!by_row) {
    require_shape(grid.tensor, {rows, 1});
  }

  const std::optional<RawTensor> input_scale = module.take_input_scale();
  if (input_scale) read_scales(*input_scale, 0, 1);
  const bool fp8_input = input_scale || (rule && rule->fp8_input);
  return {{.shape = weight.shape(), .format = format, .fp8_input = fp8_input},
          [=](const CodedRows& target) { decode(weight, grid, target); }};
}

}  // namespace strait
