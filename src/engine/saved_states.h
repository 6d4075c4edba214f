#pragma once

#include <cstdint>
#include <map>
#include <memory_resource>
#include <utility>
#include <vector>

#include "engine/id_pool.h"
#include "engine/prefix_tree.h"

namespace strait {

// What a saved state is for, which decides its worth.
enum class StateRole : uint8_t {
  kSpare,     // a few tokens past another: worth less than any that is not
  kWaypoint,  // on the grid, or left behind by its conversation: worth a part of its gap
  kFork,      // where a request may well part: worth its gap
  kTip,       // where a conversation should go on: worth all of that conversation
  kShared,    // where several have started: worth as much as a tip, and never left behind
};

struct SavedState {
  StateRole role = StateRole::kFork;
  int length = 0;
  int gap = 0;   // tokens since the state before it, when it was saved
  int base = 0;  // the length of the shared state that its conversation started from
  int uses = 0;
  PrefixTree::Node* node = nullptr;
};

// The recurrent states that the cache keeps, in the order in which it gives them up. That order is
// GreedyDual's: a state's rank is its worth in tokens plus the level at its last use, and the level
// rises to the rank of each state that loses its place. So a long conversation outlasts many short
// requests, but not all.
class SavedStates {
 public:
  explicit SavedStates(IdPool& slots);

  int count() const { return static_cast<int>(order_.size()); }
  // After changing a state, call refresh().
  SavedState& operator[](int32_t slot) { return entries_[slot].state; }

  void add(int32_t slot, const SavedState& state);
  void refresh(int32_t slot);
  void remove(int32_t slot);

  // The slot of the lowest state that can go, or kNoSlot. With a `rival`, it is also kNoSlot if
  // that would rank lower still and is no tip. One that this step copies from can go, but does not
  // free its slot.
  int32_t choose_victim(const SavedState* rival, bool to_free_slot);

 private:
  using Rank = std::pair<int64_t, int64_t>;  // then by time of use

  struct Entry {
    SavedState state;
    Rank rank;
  };

  int64_t rank_of(const SavedState& state) const;

  IdPool& slots_;
  std::vector<Entry> entries_;  // by slot
  std::pmr::unsynchronized_pool_resource memory_;
  std::pmr::map<Rank, int32_t> order_{&memory_};
  int64_t level_ = 0;
  int64_t clock_ = 0;
};

}  // namespace strait
