#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace strait {

// Counts the users of each page or slot. Running requests *hold* an id, the prefix cache *keeps*
// it, and it is free when neither does. Used ids go out again before fresh ones, so memory that is
// mapped on first touch grows only to the most that was held at once, plus `extra`.
class IdPool {
 public:
  explicit IdPool(int count, int extra = INT32_MAX) : count_(count), extra_(extra) {
    users_.reserve(count);
    free_.reserve(count);
  }

  // Free, or only kept.
  int available() const { return count_ - held_; }
  int in_use() const { return touched() - static_cast<int>(free_.size()); }
  int touched() const { return static_cast<int>(users_.size()); }
  bool is_held(int32_t id) const { return users_[id].holders > 0; }

  // If not, and some are available, the cache has to drop one.
  bool can_take() const {
    return !free_.empty() ||
           (touched() < count_ && touched() - std::max(most_held_, held_ + 1) < extra_);
  }

  // A free id, now held.
  int32_t take() {
    if (free_.empty()) {
      free_.push_back(touched());
      users_.emplace_back();
    }
    const int32_t id = free_.back();
    free_.pop_back();
    hold(id);
    return id;
  }

  void hold(int32_t id) {
    if (users_[id].holders++ == 0) most_held_ = std::max(most_held_, ++held_);
  }
  void release(int32_t id) {
    if (--users_[id].holders == 0) --held_;
    free_if_unused(id);
  }

  void keep(int32_t id) { ++users_[id].keepers; }
  void drop(int32_t id) {
    --users_[id].keepers;
    free_if_unused(id);
  }

 private:
  struct Users {
    int holders = 0;
    int keepers = 0;
  };

  void free_if_unused(int32_t id) {
    if (users_[id].holders == 0 && users_[id].keepers == 0) free_.push_back(id);
  }

  int count_;
  int extra_;
  int held_ = 0;
  int most_held_ = 0;
  std::vector<Users> users_;  // of the ids touched so far
  std::vector<int32_t> free_;
};

}  // namespace strait
