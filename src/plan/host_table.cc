#include "plan/host_table.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace strait {

HostTable::HostTable(const Weight& weight, const TensorSource* source)
    : columns_(weight.columns), dummy_(dummy_generator(weight)) {
  if (columns_ > kMaxHostColumns) {
    fail("{} has rows of {} numbers, and at most {} are supported; use another model", weight.name,
         columns_, kMaxHostColumns);
  }
  if (source == nullptr) return;
  int64_t first = 0;
  for (const RowRun& run : weight.runs) {
    shards_.push_back({first, run.first, source->map(run.tensor)});
    first += run.count;
  }
}

const HostTable::Shard& HostTable::shard_of(int64_t row) const {
  return std::ranges::upper_bound(shards_, row, {}, &Shard::first)[-1];
}

void HostTable::gather(std::span<const int64_t> rows, DType dtype, std::byte* target) const {
  // The rows lie far apart, so their misses should overlap.
  for (const int64_t row : shards_.empty() ? rows.first(0) : rows) {
    const Shard& shard = shard_of(row);
    shard.rows->prefetch(row - shard.first + shard.first_stored);
  }
  std::array<float, kMaxHostColumns> room;
  const std::span values = std::span(room).first(columns_);
  for (const int64_t row : rows) {
    if (shards_.empty()) {
      for (int i = 0; i < columns_; ++i) values[i] = dummy_(row * columns_ + i);
    } else {
      const Shard& shard = shard_of(row);
      shard.rows->read(row - shard.first + shard.first_stored, values);
    }
    from_floats(dtype, values, target);
    target += columns_ * size_of(dtype);
  }
}

}  // namespace strait
