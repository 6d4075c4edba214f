#pragma once

#include <array>
#include <cstdint>

#include "plan/step.h"

namespace strait {

struct SchedulerCounts {
  int64_t prefill_rows = 0;
  int64_t prompt_tokens = 0;  // of the requests that have started
  int64_t cached_tokens = 0;  // among them
  int64_t reply_tokens = 0;
  int64_t preemptions = 0;
  int64_t rests = 0;  // of one reply for one step
  int64_t draft_rounds = 0;
  int64_t drafts = 0;
  int64_t accepted_drafts = 0;
  std::array<int64_t, kMaxDrafts> accepted_at{};  // by a draft's place in its round
};

struct EngineLoad : SchedulerCounts {
  int running = 0;
  int waiting = 0;
  double cache_usage = 0;  // the share of pages that running requests hold
};

}  // namespace strait
