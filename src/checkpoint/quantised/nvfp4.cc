#include <algorithm>
#include <cmath>

#include "checkpoint/quantised/module.h"

namespace strait {
namespace {

constexpr int kGroup = layout_of(Format::kNvfp4).group;

void decode(const RawTensor& weight, const RawTensor& scales, float global, const CodedRows& rows) {
  const int64_t groups = rows.columns / kGroup;
  const std::vector<uint8_t> bytes = read_bytes(scales, rows.first * groups, rows.count * groups);
  if (std::ranges::max(bytes) >= 0x7F)
    reject(scales, "holds a scale that is negative or not finite");
  for (int i = 0; i < rows.count; ++i) {
    *rows[i].row_scale = global;
    std::copy_n(&bytes[i * groups], groups, rows[i].group_scales);
  }
  read_nibble_rows(weight, rows);
}

}  // namespace

QuantisedMatrix open_nvfp4(StoredModule& module) {
  const bool modelopt = !module.has("weight_packed");
  const RawTensor weight = module.take_matrix(modelopt ? "weight" : "weight_packed", {"U8"});
  const int64_t rows = weight.shape()[0];
  const int64_t columns = 2 * weight.shape()[1];
  if (columns % kGroup != 0) reject(weight, "has a shape that is not whole groups of 16 weights");
  const RawTensor scales = module.take("weight_scale", {"F8_E4M3"});
  require_shape(scales, {rows, columns / kGroup});

  // ModelOpt's scale multiplies, and that of compressed-tensors divides.
  const RawTensor whole = module.take_scalar(modelopt ? "weight_scale_2" : "weight_global_scale");
  const float stored = read_scales(whole, 0, 1)[0];
  const float global = modelopt ? stored : 1 / stored;
  if (!std::isfinite(global)) reject(whole, "holds a scale whose inverse is not finite");
  // It may be infinite, where an expert got only zeros in calibration.
  module.take_input_scale();
  return {{.shape = {rows, columns}, .format = Format::kNvfp4},
          [=](const CodedRows& target) { decode(weight, scales, global, target); }};
}

}  // namespace strait
