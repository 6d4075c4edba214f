// Activation order: GPTQ's desc_act, and the "actorder: group" of compressed-tensors.

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/quantised/module.h"

namespace strait {
namespace {

// The columns of the first group, then of the second, and so on.
std::vector<int32_t> read_order(const RawTensor& indices, int group) {
  const auto columns = static_cast<int>(indices.shape()[0]);
  std::vector<int32_t> groups(columns);
  indices.read(0, std::as_writable_bytes(std::span(groups)));
  // compressed-tensors leaves -1 everywhere in a module that it did not calibrate.
  if (std::ranges::count(groups, -1) == columns) {
    for (int column = 0; column < columns; ++column) groups[column] = column / group;
  }
  std::vector<int> counts(ceil_div(columns, group));
  std::vector<int32_t> order(columns);
  for (int column = 0; column < columns; ++column) {
    const int own = groups[column];
    if (own < 0 || own >= std::ssize(counts)) {
      reject(indices, fmt::format("names the group {}, of only {}", own, counts.size()));
    }
    const int size = std::min(group, columns - own * group);
    if (counts[own] == size) {
      reject(indices, fmt::format("puts more than {} columns in the group {}", size, own));
    }
    order[own * group + counts[own]++] = column;
  }
  return order;
}

}  // namespace

QuantisedMatrix sorted_by_group(QuantisedMatrix matrix, const RawTensor& indices, int group) {
  require_shape(indices, {matrix.info.shape.back()});
  const std::vector<int32_t> found = read_order(indices, group);
  if (std::ranges::is_sorted(found)) return matrix;
  const std::string_view bytes(reinterpret_cast<const char*>(found.data()),
                               std::span(found).size_bytes());
  matrix.info.column_order = std::hash<std::string_view>()(bytes) | 1;

  // The orders of all experts would fill hundreds of MB, so each is read again when it is needed.
  matrix.column_order = [indices, group] { return read_order(indices, group); };
  matrix.decode = [indices, group, decode = std::move(matrix.decode)](const CodedRows& rows) {
    decode(rows);
    const std::vector<int32_t> order = read_order(indices, group);
    std::vector<uint8_t> stored(order.size());
    for (int row = 0; row < rows.count; ++row) {
      uint8_t* codes = rows[row].codes;
      std::copy_n(codes, stored.size(), stored.begin());
      std::ranges::transform(order, codes, [from = stored.data()](int32_t at) { return from[at]; });
    }
  };
  return matrix;
}

}  // namespace strait
