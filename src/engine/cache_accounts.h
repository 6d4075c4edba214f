#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/id_pool.h"
#include "engine/policy.h"
#include "engine/prefix_tree.h"
#include "engine/save_points.h"
#include "engine/saved_states.h"
#include "plan/step.h"

namespace strait {

// One sequence's part of the cache, as it will be once the steps planned so far have run.
struct Holding {
  std::vector<int32_t> pages;
  int32_t slot = kNoSlot;
  int length = 0;
  int folded = 0;  // the slot can go on from any length between this and `length`

  SavePoints save_points;
  int base = 0;  // see SavedState
};

// Who has which page and slot: the running sequences, and the prefix cache in whatever they leave.
//
// Steps run in the order in which they are planned. So a page or slot can change hands, and what a
// step computes can enter the cache, as soon as that step is planned.
class CacheAccounts {
 public:
  // Valid until the accounts change.
  struct Hit {
    PrefixTree::Place resume;  // where a sequence can go on
    int parting = 0;           // how many of its tokens are cached, with a state or without
  };

  CacheAccounts(const Limits& limits, const Policy& policy);

  bool caching() const { return caching_; }
  Hit look_up(CacheKey key) const;

  // Whether open() has room for `tokens`, with `spare_pages` left over.
  bool can_open(const Hit& hit, int tokens, int spare_pages) const;
  // Gives an empty holding a slot and the pages for `tokens`, and adds to `step` the copies that
  // let it go on from the hit. `forks` are those of its request.
  void open(Holding& holding, const Hit& hit, int tokens, std::span<const int> forks, Step& step);
  // Adds pages until `tokens` fit, or none.
  bool grow(Holding& holding, int tokens);
  // Offers the cache the rows from `from` to the holding's length, which `step` computes, and adds
  // the saves that this takes.
  void offer(Holding& holding, CacheKey key, int from, Step& step);
  // The step is planned, so the slots and pages that it copies from or saves in are not held now.
  void end_step();
  // Leaves the holding's work to the cache and empties it.
  void close(Holding& holding, CacheKey key, bool will_return);

  // These count what the cache would give up.
  int available_pages() const { return pages_.available(); }
  int available_slots() const { return slots_.available(); }
  const IdPool& pages() const { return pages_; }
  const IdPool& slots() const { return slots_; }
  // Empties the prefix cache.
  void clear();

 private:
  using Node = PrefixTree::Node;

  int note_use(Node& resumed, std::span<const int> forks);
  int32_t save(Holding& holding, CacheKey key, SavedState state, bool awaited, bool own_slot);
  int32_t take_page();
  void evict(Node& node);

  bool recurrent_;
  bool caching_;
  int most_states_;
  IdPool pages_;
  IdPool slots_;
  PrefixTree tree_{pages_};  // in a recurrent model, each leaf has a state
  SavedStates states_{slots_};
  std::vector<int32_t> step_pages_;
  std::vector<int32_t> step_slots_;
};

}  // namespace strait
