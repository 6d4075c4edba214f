#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/id_pool.h"
#include "plan/step.h"

namespace strait {

constexpr int pages_for(int tokens) { return tokens / kPageTokens + (tokens % kPageTokens != 0); }

// One sequence's part of the cache, as it will be once the steps planned so far have run.
struct Holding {
  std::vector<int32_t> pages;
  int32_t slot = kNoSlot;
  int length = 0;
  bool after_drafts = false;  // so its next step must be short

  int32_t snapshot_slot = kNoSlot;
  int snapshot_length = 0;  // 0 while that slot holds nothing
};

// Who has which page and slot. It also keeps the last turn of a conversation, for as long as
// nobody else needs the room.
class CacheAccounts {
 public:
  // A `recurrent` model can resume only where a state exists.
  CacheAccounts(const Limits& limits, bool recurrent)
      : recurrent_(recurrent), pages_(limits.pages), slots_(limits.slots) {}

  // Gives an empty holding a slot and the pages for all of `tokens`, or nothing. With `resume` it
  // starts from what the kept turn shares with them.
  bool open(Holding& holding, std::span<const int32_t> tokens, bool resume);
  // Adds a slot for a snapshot, if the model has a state and one is free.
  void add_snapshot_slot(Holding& holding);
  // Adds pages until `tokens` fit, or none.
  bool grow(Holding& holding, int tokens);
  void release(Holding& holding);
  // Makes this the kept turn.
  void keep(Holding holding, std::vector<int32_t> tokens);

  // These count what the kept turn would give up.
  int available_pages() const;
  int available_slots() const;

 private:
  void take_over_kept(Holding& holding, std::span<const int32_t> tokens);
  void shrink(Holding& holding, int tokens);

  bool recurrent_;
  IdPool pages_;
  IdPool slots_;
  Holding kept_;
  std::vector<int32_t> kept_tokens_;
};

}  // namespace strait
