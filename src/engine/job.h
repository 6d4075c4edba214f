#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/acceptance.h"
#include "engine/cache_accounts.h"
#include "engine/draft_budget.h"
#include "engine/prompt_lookup.h"
#include "engine/request.h"
#include "engine/steering.h"

namespace strait {

// Lower goes first.
struct Urgency {
  int priority = 0;
  RequestId id = 0;

  auto operator<=>(const Urgency&) const = default;
};

using SharedTokens = std::shared_ptr<const std::vector<int32_t>>;

// A request, from its arrival to its end.
struct Job {
  Job(RequestId id, Request from, SharedTokens prompt, int context, int vocabulary);

  Urgency urgency() const { return {request.priority, id}; }
  int prompt_length() const { return request.sampling.prompt_length; }
  bool running() const { return waiting_tokens == nullptr; }
  // The prompt, then the reply.
  std::span<const int32_t> known() const { return running() ? tokens : *waiting_tokens; }
  int known_tokens() const { return static_cast<int>(known().size()); }
  // The tokens of the reply, with those in flight, but for drafts that may yet be accepted.
  int replied() const { return known_tokens() + unseen_tokens - prompt_length(); }

  // The most tokens that it can have once the steps in flight are done.
  int most_tokens() const { return known_tokens() + unseen_tokens + drafting.unseen; }

  // Whether all that is left to run is the token sampled last.
  bool replying() const {
    return replied() > 0 && holding.length == prompt_length() + replied() - 1;
  }
  // Whether scores of the prompt are still to be reported.
  bool scoring() const { return request.score && scored_rows < prompt_length() - 1; }
  int rows_ready() const;
  // Whether its next row cannot be planned before the token in flight is known.
  bool awaits_token() const;

  CacheKey key() const { return {cache_root, known()}; }
  // The part of the key that may come from the cache. A row runs if its logits are needed.
  CacheKey reusable() const { return key().up_to(scoring() ? scored_rows : known_tokens() - 1); }

  RequestId id;
  Request request;
  Steering steering;
  SharedTokens waiting_tokens;  // null while it runs
  std::vector<int32_t> tokens;  // empty while it waits
  int token_limit = 0;
  std::string cache_root;

  Holding holding;        // while it runs
  int unseen_tokens = 0;  // that the steps in flight sample, drafts aside
  int scored_rows = 0;
  bool started = false;

  struct Drafting {
    std::unique_ptr<PromptLookup> lookup;  // only while it runs
    bool looks_up = false;                 // its next drafts go on from tokens that it has to see
    int unseen = 0;                        // drafts in the steps in flight
    int proposed = 0;                      // by the head, for its next step
    std::array<int32_t, kMaxDrafts> proposals{};  // known once no step is in flight
    Acceptance of_head;
    Acceptance of_lookup;
    DraftBudget budget;
  } drafting;

  // While it waits for another job to compute the start that they have in common.
  struct Wait {
    RequestId leader = -1;
    int length = 0;
  } wait;
  int waits = 0;
};

}  // namespace strait
