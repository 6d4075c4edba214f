#include "engine/cache_accounts.h"

#include <algorithm>
#include <utility>

namespace strait {
namespace {

// Empties a holding, but not the capacity of its page table.
void forget(Holding& holding) {
  holding.pages.clear();
  holding = {.pages = std::move(holding.pages)};
}

}  // namespace

int CacheAccounts::available_pages() const {
  return pages_.available() + static_cast<int>(kept_.pages.size());
}

int CacheAccounts::available_slots() const {
  return slots_.available() + (kept_.slot != kNoSlot) + (kept_.snapshot_slot != kNoSlot);
}

bool CacheAccounts::open(Holding& holding, std::span<const int32_t> tokens, bool resume) {
  const int count = static_cast<int>(tokens.size());
  if (available_slots() == 0 || available_pages() < pages_for(count)) return false;
  if (resume && kept_.slot != kNoSlot) {
    take_over_kept(holding, tokens);
    shrink(holding, count);
  } else {
    if (slots_.available() == 0) release(kept_);
    holding.slot = slots_.take();
  }
  return grow(holding, count);
}

void CacheAccounts::take_over_kept(Holding& holding, std::span<const int32_t> tokens) {
  holding = kept_;
  forget(kept_);

  // The last token always runs, since the next is sampled from its row.
  const auto reusable = tokens.first(std::min<size_t>(tokens.size() - 1, holding.length));
  const auto shared =
      static_cast<int>(std::ranges::mismatch(reusable, kept_tokens_).in1 - reusable.begin());
  if (!recurrent_ || shared == holding.length) {
    holding.length = shared;
    return;
  }
  holding.length = holding.snapshot_length <= shared ? holding.snapshot_length : 0;
  if (holding.length > 0) std::swap(holding.slot, holding.snapshot_slot);
  holding.snapshot_length = 0;
  holding.after_drafts = false;
}

void CacheAccounts::add_snapshot_slot(Holding& holding) {
  if (recurrent_ && holding.snapshot_slot == kNoSlot && slots_.available() > 0) {
    holding.snapshot_slot = slots_.take();
  }
}

bool CacheAccounts::grow(Holding& holding, int tokens) {
  const int missing = pages_for(tokens) - static_cast<int>(holding.pages.size());
  if (missing > available_pages()) return false;
  if (missing > pages_.available()) release(kept_);
  for (int i = 0; i < missing; ++i) holding.pages.push_back(pages_.take());
  return true;
}

void CacheAccounts::shrink(Holding& holding, int tokens) {
  while (std::ssize(holding.pages) > pages_for(tokens)) {
    pages_.give_back(holding.pages.back());
    holding.pages.pop_back();
  }
}

void CacheAccounts::release(Holding& holding) {
  shrink(holding, 0);
  if (holding.snapshot_slot != kNoSlot) slots_.give_back(holding.snapshot_slot);
  if (holding.slot != kNoSlot) slots_.give_back(holding.slot);
  forget(holding);
}

void CacheAccounts::keep(Holding holding, std::vector<int32_t> tokens) {
  release(kept_);
  kept_ = std::move(holding);
  kept_tokens_ = std::move(tokens);
}

}  // namespace strait
