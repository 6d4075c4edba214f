#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace strait {

// The free pages or slots. What came back last goes out first, so memory that is mapped on first
// touch grows only with the peak in use.
class IdPool {
 public:
  explicit IdPool(int count) : free_(count) { std::iota(free_.rbegin(), free_.rend(), 0); }

  int available() const { return static_cast<int>(free_.size()); }

  int32_t take() {
    const int32_t id = free_.back();
    free_.pop_back();
    return id;
  }

  void give_back(int32_t id) { free_.push_back(id); }

 private:
  std::vector<int32_t> free_;
};

}  // namespace strait
