#include "support/script.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace strait {

Script::Script(const Limits& limits, int vocabulary)
    : vocabulary_(vocabulary), slots_(limits.slots), free_pages_(limits.pages) {
  std::iota(free_pages_.begin(), free_pages_.end(), 0);
}

Step Script::write(const std::vector<Turn>& turns) {
  Step step = std::exchange(next_, {});
  for (const Turn& turn : turns) step.draft_passes = std::max(step.draft_passes, turn.draft_passes);
  step.drafts_rare_tokens = std::ranges::any_of(turns, &Turn::drafts_rare_tokens);
  for (const bool is_short : {true, false}) {
    for (const Turn& turn : turns) {
      if ((turn.rows <= kMaxShortRows) == is_short) append(step, turn);
    }
  }
  return step;
}

int32_t Script::take_page() {
  if (free_pages_.empty()) fail("the script has run out of pages; raise its limits");
  const auto place = free_pages_.begin() + pick(0, static_cast<int>(free_pages_.size()) - 1);
  const int32_t page = *place;
  free_pages_.erase(place);
  return page;
}

void Script::append(Step& step, Turn turn) {
  if (turn.restart) release(turn.slot);
  Slot& slot = slots_[turn.slot];
  const int end = slot.length + turn.rows + (turn.draft_passes > 0 ? step.draft_passes - 1 : 0);
  while (std::ssize(slot.pages) * kPageTokens < end) {
    slot.pages.push_back(take_page());
  }
  if (turn.drafts > 0) turn.outputs = turn.rows;
  while (std::ssize(turn.tokens) < turn.rows) turn.tokens.push_back(pick(0, vocabulary_ - 1));
  if (turn.follow) turn.tokens.front() = kLastSampled;
  turn.targets.resize(turn.outputs, kNoTarget);

  step.sequences.push_back(
      {.slot = turn.slot,
       .position = turn.follow ? kSlotLength : slot.length,
       .first_row = static_cast<int32_t>(step.tokens.size()),
       .rows = turn.rows,
       .drafts = turn.drafts,
       .first_page = static_cast<int32_t>(step.pages.size()),
       .first_output = static_cast<int32_t>(step.targets.size()),
       .outputs = turn.outputs,
       .first_save = static_cast<int32_t>(step.saves.size()),
       .saves = static_cast<int32_t>(turn.saves.size()),
       .first_bias = static_cast<int32_t>(step.biases.size()),
       .biases = static_cast<int32_t>(turn.biases.size()),
       .first_mask = static_cast<int32_t>(step.masks.size() / mask_words(vocabulary_)),
       .masks = static_cast<int32_t>(turn.allowed.size()),
       .top_logprobs = turn.top_logprobs,
       .sampling = turn.sampling,
       .end_tokens = {-1, turn.end_token, -1},
       .next_token = (slot.length + turn.rows) % vocabulary_,
       .draft_row = turn.draft_passes > 0 ? shape_of(step).drafting : kNoRow});
  step.tokens.insert(step.tokens.end(), turn.tokens.begin(), turn.tokens.end());
  step.pages.insert(step.pages.end(), slot.pages.begin(), slot.pages.end());
  step.targets.insert(step.targets.end(), turn.targets.begin(), turn.targets.end());
  step.biases.insert(step.biases.end(), turn.biases.begin(), turn.biases.end());
  for (const std::vector<int32_t>& allowed : turn.allowed) {
    const size_t first = step.masks.size();
    step.masks.resize(first + mask_words(vocabulary_));
    for (const int32_t token : allowed) step.masks[first + token / 32] |= 1U << token % 32;
  }

  for (const Save& save : turn.saves) {
    step.saves.push_back(save);
    release(save.slot);
    slots_[save.slot].length = slot.length + save.after;
  }
  slot.length += turn.rows - turn.drafts;
}

void Script::accept(const Step& step, const std::vector<int32_t>& accepted) {
  for (size_t i = 0; i < accepted.size(); ++i) slots_[step.sequences[i].slot].length += accepted[i];
}

void Script::hand_over(int slot, int save_slot) {
  std::swap(slots_[slot].pages, slots_[save_slot].pages);
  release(slot);
}

void Script::fork(int owner, int saved, int slot) {
  release(slot);
  const int length = slots_[saved].length;
  const int whole = length / kPageTokens;
  const std::vector<int32_t>& pages = slots_[owner].pages;
  slots_[slot] = {length, {pages.begin(), pages.begin() + whole}, whole};
  next_.slot_copies.push_back({saved, slot});
  if (length % kPageTokens == 0) return;
  slots_[slot].pages.push_back(take_page());
  next_.page_copies.push_back({pages[whole], slots_[slot].pages.back()});
}

void Script::release(int slot) {
  const std::vector<int32_t>& pages = slots_[slot].pages;
  free_pages_.insert(free_pages_.end(), pages.begin() + slots_[slot].borrowed, pages.end());
  slots_[slot] = {};
}

}  // namespace strait
