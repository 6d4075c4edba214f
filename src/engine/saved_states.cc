#include "engine/saved_states.h"

#include <algorithm>

namespace strait {
namespace {

// A request is taken to part at a fork this many times as often as just after a waypoint.
constexpr int kWaypointOdds = 8;

}  // namespace

SavedStates::SavedStates(IdPool& slots) : slots_(slots), entries_(slots.available()) {}

int64_t SavedStates::rank_of(const SavedState& state) const {
  switch (state.role) {
    case StateRole::kSpare:
      return -1;
    case StateRole::kWaypoint:
      return level_ + state.gap / kWaypointOdds;
    case StateRole::kFork:
      return level_ + state.gap;
    case StateRole::kTip:
    case StateRole::kShared:
      break;
  }
  return level_ + state.length - state.base;
}

void SavedStates::add(int32_t slot, const SavedState& state) {
  entries_[slot] = {state};
  state.node->slot = slot;
  slots_.keep(slot);
  refresh(slot);
}

void SavedStates::refresh(int32_t slot) {
  Entry& entry = entries_[slot];
  order_.erase(entry.rank);
  entry.rank = {rank_of(entry.state), ++clock_};
  order_.emplace(entry.rank, slot);
}

void SavedStates::remove(int32_t slot) {
  order_.erase(entries_[slot].rank);
  entries_[slot].state.node->slot = kNoSlot;
  slots_.drop(slot);
}

int32_t SavedStates::choose_victim(const SavedState* rival, bool to_free_slot) {
  const auto lowest = std::ranges::find_if(order_, [&](const auto& ranked) {
    const int32_t slot = ranked.second;
    return !slots_.is_held(slot) || (!to_free_slot && entries_[slot].state.uses > 0);
  });
  if (lowest == order_.end()) return kNoSlot;
  const int64_t rank = lowest->first.first;
  const int64_t losing_rank = rival != nullptr ? std::min(rank, rank_of(*rival)) : rank;
  // Abandoned conversations must not keep a new one out, so only the last state can refuse a tip.
  // If a whole conversation has to go for it, those as old are as good as gone.
  const bool insists = rival != nullptr && rival->role == StateRole::kTip && count() > 1;
  const bool ends_one = insists && entries_[lowest->second].state.role == StateRole::kTip;
  level_ = std::max(level_, ends_one ? rank : losing_rank);
  return insists || losing_rank == rank ? lowest->second : kNoSlot;
}

}  // namespace strait
