#pragma once

#include <span>
#include <vector>

#include "engine/saved_states.h"

namespace strait {

// A state within so many tokens of an earlier one is a spare.
inline constexpr int kFewTokens = 16;
// Fewer tokens than this are computed again sooner than saved or waited for.
inline constexpr int kLeastWorthSaving = 32;

// The lengths at which one sequence offers its recurrent state to the cache.
class SavePoints {
 public:
  struct Point {
    int length = 0;
    StateRole role = StateRole::kFork;
    bool awaited = false;  // by other requests, so it is saved whatever its worth
  };

  // For a prompt of `prompt` tokens that goes on from `resumed`, parts from the cached tokens at
  // `parting`, and names `forks`, which rise.
  void choose(int prompt, int resumed, int parting, std::span<const int> forks);
  void add_awaited(int length) { add(length).awaited = true; }

  // Those after `from`, up to and including `to`.
  std::span<const Point> between(int from, int to) const;
  // The state at one of them.
  SavedState describe(const Point& point) const;
  // The state of a sequence that stops at `length`, where the cache has one at `before`.
  SavedState describe_end(int length, int before, bool will_return) const;

 private:
  Point& add(int length);

  std::vector<Point> points_;  // rising
  int resumed_ = 0;
  int tip_ = 0;
};

}  // namespace strait
