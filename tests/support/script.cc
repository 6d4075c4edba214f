#include "support/script.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace strait {

Script::Script(const Limits& limits, int vocabulary)
    : vocabulary_(vocabulary), slots_(limits.slots), free_pages_(limits.pages) {
  std::iota(free_pages_.begin(), free_pages_.end(), 0);
}

Step Script::write(const std::vector<Turn>& turns) {
  Step step;
  for (const bool is_short : {true, false}) {
    for (const Turn& turn : turns) {
      if ((turn.rows <= kMaxShortRows) == is_short) append(step, turn);
    }
  }
  return step;
}

void Script::append(Step& step, Turn turn) {
  if (turn.restart) release(turn.slot);
  Slot& slot = slots_[turn.slot];
  while (std::ssize(slot.pages) * kPageTokens < slot.length + turn.rows) {
    if (free_pages_.empty()) fail("the script has run out of pages; raise its limits");
    const auto page = free_pages_.begin() + pick(0, static_cast<int>(free_pages_.size()) - 1);
    slot.pages.push_back(*page);
    free_pages_.erase(page);
  }
  if (turn.drafts > 0) turn.outputs = turn.rows;
  while (std::ssize(turn.tokens) < turn.rows) turn.tokens.push_back(pick(0, vocabulary_ - 1));
  if (turn.follow) turn.tokens.front() = kLastSampled;
  turn.targets.resize(turn.outputs, kNoTarget);

  step.sequences.push_back({.slot = turn.slot,
                            .position = turn.follow ? kSlotLength : slot.length,
                            .first_row = static_cast<int32_t>(step.tokens.size()),
                            .rows = turn.rows,
                            .drafts = turn.drafts,
                            .first_page = static_cast<int32_t>(step.pages.size()),
                            .first_output = static_cast<int32_t>(step.targets.size()),
                            .outputs = turn.outputs,
                            .save_after = turn.save_after,
                            .save_slot = turn.save_slot,
                            .sampling = turn.sampling});
  step.tokens.insert(step.tokens.end(), turn.tokens.begin(), turn.tokens.end());
  step.pages.insert(step.pages.end(), slot.pages.begin(), slot.pages.end());
  step.targets.insert(step.targets.end(), turn.targets.begin(), turn.targets.end());

  if (turn.save_after > 0) {
    release(turn.save_slot);
    slots_[turn.save_slot].length = slot.length + turn.save_after;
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

void Script::release(int slot) {
  free_pages_.insert(free_pages_.end(), slots_[slot].pages.begin(), slots_[slot].pages.end());
  slots_[slot] = {};
}

}  // namespace strait
