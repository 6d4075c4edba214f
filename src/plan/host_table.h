#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plan/weight.h"

namespace strait {

inline constexpr int kMaxHostColumns = 4096;

// A weight that stays in mapped host memory. Without a source, each row is made when it is asked
// for. Several threads may use one.
class HostTable {
 public:
  HostTable(const Weight& weight, const TensorSource* source);

  // Writes these rows one after another.
  void gather(std::span<const int64_t> rows, DType dtype, std::byte* target) const;

 private:
  struct Shard {
    int64_t first;  // of the table's rows
    int64_t first_stored;
    std::unique_ptr<const MappedRows> rows;
  };

  const Shard& shard_of(int64_t row) const;

  int columns_;
  DummyGenerator dummy_;
  std::vector<Shard> shards_;
};

}  // namespace strait
