#pragma once

#include <cstdint>
#include <vector>

namespace strait {

// Ends a reply once some pattern of tokens has come `min_count` times in a row.
struct LoopDetection {
  int min_pattern_size = 1;
  int max_pattern_size = 0;  // 0 turns it off
  int min_count = 0;
};

// A token costs one comparison for each size of pattern, however long the reply or the count.
class LoopDetector {
 public:
  explicit LoopDetector(const LoopDetection& rule)
      : rule_(rule), runs_(rule.max_pattern_size + 1) {}

  // Whether this token completes a loop.
  bool push(int32_t token) {
    if (rule_.max_pattern_size == 0) return false;
    bool loops = false;
    const int known = static_cast<int>(tokens_.size());
    for (int size = rule_.min_pattern_size; size <= rule_.max_pattern_size && size <= known;
         ++size) {
      runs_[size] = tokens_[known - size] == token ? runs_[size] + 1 : 0;
      loops |= runs_[size] >= int64_t{size} * (rule_.min_count - 1);
    }
    tokens_.push_back(token);
    return loops;
  }

 private:
  LoopDetection rule_;
  std::vector<int32_t> tokens_;
  std::vector<int> runs_;  // by size: how many tokens in a row equal the one that far before them
};

}  // namespace strait
