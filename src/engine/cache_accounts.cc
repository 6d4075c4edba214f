#include "engine/cache_accounts.h"

#include <algorithm>

namespace strait {
namespace {

using Place = PrefixTree::Place;

// The deepest saved state at or before a place.
Place state_before(Place place) {
  for (PrefixTree::Node* node = place.node; node != nullptr; node = node->parent) {
    if (node->slot != kNoSlot && node->end <= place.length) return {node, node->end};
  }
  return {};
}

}  // namespace

CacheAccounts::CacheAccounts(const Limits& limits, const Policy& policy)
    : recurrent_(policy.recurrent),
      caching_(policy.prefix_caching &&
               (!recurrent_ || (limits.slots > limits.sequences && policy.saved_states > 0))),
      most_states_(policy.saved_states),
      pages_(limits.pages, policy.extra_pages),
      slots_(limits.slots) {
  step_pages_.reserve(limits.sequences);
  step_slots_.reserve(limits.sequences * (1 + kMaxSaves));
}

CacheAccounts::Hit CacheAccounts::look_up(CacheKey key) const {
  const Place known = tree_.find(key);
  return {recurrent_ ? state_before(known) : known, known.length};
}

bool CacheAccounts::can_open(const Hit& hit, int tokens, int spare_pages) const {
  const auto [resumed, length] = hit.resume;
  int pages = pages_for(tokens) - length / kPageTokens + spare_pages;
  int last_counted = INT32_MAX;
  for (const Node* node = resumed; node != nullptr && node->end > 0; node = node->parent) {
    if (node->start / kPageTokens == last_counted) continue;
    last_counted = node->start / kPageTokens;
    pages += pages_.is_held(node->page) ? 0 : 1;
  }
  const int slots = recurrent_ && length > 0 && !slots_.is_held(resumed->slot) ? 2 : 1;
  return pages <= available_pages() && slots <= available_slots();
}

void CacheAccounts::open(Holding& holding, const Hit& hit, int tokens, std::span<const int> forks,
                         Step& step) {
  const auto [resumed, length] = hit.resume;
  holding.length = holding.folded = length;
  holding.base = 0;

  // All that the hit needs is held before anything is evicted.
  PrefixTree::list_pages(hit.resume, holding.pages);
  for (const int32_t page : holding.pages) pages_.hold(page);
  const int32_t saved = length > 0 ? resumed->slot : kNoSlot;
  if (length > 0) tree_.touch(*resumed);
  if (saved != kNoSlot) {
    slots_.hold(saved);
    step_slots_.push_back(saved);
    holding.base = note_use(*resumed, forks);
  }

  if (!slots_.can_take()) evict(*states_[states_.choose_victim(nullptr, true)].node);
  holding.slot = slots_.take();
  if (saved != kNoSlot) step.slot_copies.push_back({saved, holding.slot});
  if (length % kPageTokens != 0) {
    step_pages_.push_back(holding.pages.back());
    holding.pages.back() = take_page();
    step.page_copies.push_back({step_pages_.back(), holding.pages.back()});
  }
  grow(holding, tokens);
}

// Updates the states on the way to the one that a request goes on from. Returns its base.
int CacheAccounts::note_use(Node& resumed, std::span<const int> forks) {
  const SavedState* used = nullptr;
  for (const Node* node = &resumed; node != nullptr; node = node->parent) {
    if (node->slot == kNoSlot) continue;
    SavedState& state = states_[node->slot];
    if (used == nullptr && state.role != StateRole::kSpare) {
      used = &state;
      if (++state.uses > 1) state.role = StateRole::kShared;
    } else if (state.role == StateRole::kFork || state.role == StateRole::kWaypoint) {
      const bool named = std::ranges::binary_search(forks, state.length);
      state.role = named ? StateRole::kFork : StateRole::kWaypoint;
    }
    states_.refresh(node->slot);
  }
  if (used == nullptr) return 0;
  return used->role == StateRole::kShared ? used->length : used->base;
}

bool CacheAccounts::grow(Holding& holding, int tokens) {
  const int missing = pages_for(tokens) - static_cast<int>(holding.pages.size());
  if (missing > available_pages()) return false;
  for (int i = 0; i < missing; ++i) holding.pages.push_back(take_page());
  return true;
}

void CacheAccounts::offer(Holding& holding, CacheKey key, int from, Step& step) {
  key = key.up_to(holding.length);
  if (!caching_ || key.length() <= from) return;
  if (!recurrent_) {
    tree_.insert(key, holding.pages);
    return;
  }

  // Those that matter most get the slots, and the step's few saves, first.
  const auto first_save = std::ssize(step.saves);
  for (const StateRole turn :
       {StateRole::kTip, StateRole::kFork, StateRole::kWaypoint, StateRole::kSpare}) {
    for (const SavePoints::Point& point : holding.save_points.between(from, key.length())) {
      const SavedState state = holding.save_points.describe(point);
      const bool awaited = point.awaited && state.role != StateRole::kSpare;
      if ((awaited ? StateRole::kTip : state.role) != turn) continue;
      if (std::ssize(step.saves) - first_save == kMaxSaves) break;
      const int32_t slot = save(holding, key, state, awaited, false);
      if (slot == kNoSlot) continue;
      step_slots_.push_back(slot);
      step.saves.push_back({point.length - from, slot});
    }
  }
  std::ranges::sort(std::span(step.saves).subspan(first_save), {}, &Save::after);
}

// Enters a state, unless it is there already or not worth its room. Returns its slot, which is
// held.
int32_t CacheAccounts::save(Holding& holding, CacheKey key, SavedState state, bool awaited,
                            bool own_slot) {
  key = key.up_to(state.length);
  state.base = holding.base;
  const Place before = look_up(key).resume;
  if (before.length == state.length) {
    tree_.touch(*before.node);
    states_.refresh(before.node->slot);
    return kNoSlot;
  }
  // A conversation has one tip.
  for (const Node* node = before.node; node != nullptr && state.role == StateRole::kTip;
       node = node->parent) {
    if (node->slot == kNoSlot || states_[node->slot].role != StateRole::kTip) continue;
    states_[node->slot].role = StateRole::kFork;
    states_.refresh(node->slot);
  }

  const bool lacks_slot = !own_slot && !slots_.can_take();
  if (lacks_slot || states_.count() == most_states_) {
    // A busy server's cache is always full, so there the shortest prompts pay for no save.
    if (!own_slot && state.length < kLeastWorthSaving) return kNoSlot;
    const int32_t victim = states_.choose_victim(awaited ? nullptr : &state, lacks_slot);
    if (victim == kNoSlot) return kNoSlot;
    evict(*states_[victim].node);
  }
  const int32_t slot = own_slot ? holding.slot : slots_.take();
  state.node = &tree_.insert(key, holding.pages);
  states_.add(slot, state);
  return slot;
}

void CacheAccounts::end_step() {
  for (const int32_t page : step_pages_) pages_.release(page);
  for (const int32_t slot : step_slots_) slots_.release(slot);
  step_pages_.clear();
  step_slots_.clear();
}

void CacheAccounts::close(Holding& holding, CacheKey key, bool will_return) {
  key = key.up_to(holding.length);
  const int length = key.length();
  if (caching_ && length > 0 && !recurrent_) {
    tree_.insert(key, holding.pages);
  } else if (caching_ && length > 0 && length >= holding.folded) {
    const SavedState state =
        holding.save_points.describe_end(length, look_up(key).resume.length, will_return);
    save(holding, key, state, false, true);
  }
  for (const int32_t page : holding.pages) pages_.release(page);
  holding.pages.clear();
  slots_.release(holding.slot);
}

void CacheAccounts::clear() {
  while (Node* leaf = tree_.oldest_leaf()) evict(*leaf);
}

int32_t CacheAccounts::take_page() {
  // A leaf whose page is held frees nothing, so it goes only if no other is left.
  const int64_t began = tree_.now();
  while (!pages_.can_take()) {
    Node& leaf = *tree_.oldest_leaf();
    if (pages_.is_held(leaf.page) && leaf.last_use <= began) {
      tree_.touch(leaf);
    } else {
      evict(leaf);
    }
  }
  return pages_.take();
}

// Removes a leaf of a model without states. In one with them it removes a node's state, and then
// the tokens that lead to no other.
void CacheAccounts::evict(Node& node) {
  if (!recurrent_) {
    tree_.remove(node);
    return;
  }
  states_.remove(node.slot);
  for (Node* left = &node; left != nullptr && left->children.empty() && left->slot == kNoSlot;) {
    left = tree_.remove(*left);
  }
}

}  // namespace strait
