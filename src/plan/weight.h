#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/coded_row.h"
#include "base/random.h"
#include "base/tensor_source.h"
#include "plan/dummy_codes.h"

namespace strait {

// An index into Plan::weights.
using WeightId = int32_t;
inline constexpr WeightId kNoWeight = -1;

// Consecutive rows of one stored tensor, whose leading axes count as rows.
struct RowRun {
  std::string tensor;
  int64_t first = 0;
  int64_t count = 0;
};

// The range that dummy weights are drawn from, uniformly.
struct DummyRange {
  float low = 0;
  float high = 0;
};

// Numbers that a model brings along: `groups` row-major matrices (one an expert), made of runs of
// stored rows. Small weights are one row.
struct Weight {
  std::string name;
  DType dtype = DType::kBF16;
  int groups = 1;
  int rows = 1;
  int columns = 0;
  std::vector<RowRun> runs;
  DummyRange dummy;
  std::vector<float> computed;  // in place of `runs`, for what the config alone determines

  // Set by the recorder. Whether a product reads it, which decides how a back end lays it out.
  bool is_matrix = false;
  // Set by the recorder. It takes no room in a back end, which reads it through a HostTable.
  bool on_host = false;

  // Only a matrix or an embedding table can be quantised, and its `dtype` then means nothing.
  Format format = Format::kFloat;
  bool fp8_input = false;     // large batches may quantise what it multiplies
  uint64_t column_order = 0;  // as in TensorInfo; of experts, not 0 if that of any is not

  // Set by narrowed(). How the runs are stored, which read_rows() rounds to the format above.
  std::optional<Format> narrowed_from;

  bool quantised() const { return format != Format::kFloat; }

  // The name of its format, or of its dtype.
  std::string_view type_name() const { return quantised() ? name_of(format) : name_of(dtype); }

  // As read_rows() gives it.
  int64_t loaded_row_bytes() const {
    return quantised() ? CodedRow::bytes(layout_of(format), columns) : row_bytes();
  }

  // As a kernel reads it.
  int64_t row_bytes() const {
    return quantised() ? packed_row_bytes(format, columns) : int64_t{columns} * size_of(dtype);
  }
  int64_t bytes() const { return row_bytes() * rows * groups; }
};

// A copy of a matrix with 4 bits a number, made as it loads, or the matrix itself if that would
// save little. It changes values, so only a draft head may use it.
Weight narrowed(Weight matrix);

// Makes the elements of a dummy weight, the same on the host and on a device.
struct DummyGenerator {
  uint64_t seed;
  float shift;
  float scale;

  // Adds before it multiplies, so that no compiler can contract the two into an FMA.
  STRAIT_PORTABLE float operator()(int64_t index) const {
    return (random_unit(seed, index) + shift) * scale;
  }
};
DummyGenerator dummy_generator(const Weight& weight);
DummyCodes dummy_codes(const Weight& weight);

// Copies `count` rows, in the weight's dtype or as CodedRows, counting rows through the groups.
// Without a source it makes dummy rows. Several threads may call it at once.
void read_rows(const Weight& weight, const TensorSource* source, int64_t first, int64_t count,
               std::byte* target);

// The numbers of one row that read_rows() gave.
void row_to_floats(const Weight& weight, const std::byte* row, std::span<float> values);

}  // namespace strait
