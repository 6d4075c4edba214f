#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "engine/cache_accounts.h"
#include "engine/request.h"
#include "plan/step.h"

namespace strait {

struct StepSummary {
  StepShape shape;
  int prefill_rows = 0;  // of prompts, and of replies that are computed again
};

struct SchedulerCounts {
  int64_t prefill_rows = 0;
  int64_t reused_tokens = 0;
  int64_t prompt_tokens = 0;  // of the requests that have started
  int64_t cached_tokens = 0;  // among them
  int64_t reply_tokens = 0;
  int64_t preemptions = 0;
  int64_t draft_rounds = 0;
  int64_t drafts = 0;
  int64_t accepted_drafts = 0;
};

// Turns requests into steps, and the steps' results into tokens. It holds no tensors, and between
// a request's arrival and its end it allocates nothing.
//
// Requests start in the order of arrival, with the pages for their whole prompt. A step has a row
// for each sequence that decodes, and prompts fill the rest of it. When a reply needs a page and
// none is left, the youngest sequence gives up its own and is computed again later.
class Scheduler {
 public:
  // The next step may be planned before the result of this one is in, but not the one after.
  static constexpr int kMaxStepsInFlight = 2;

  Scheduler(const Limits& limits, int vocabulary, bool recurrent);

  // Fails as check_request() does.
  RequestId add(Request request);
  // No more events come for it. A request that is already over is ignored.
  void cancel(RequestId id);

  // The next step, valid until the next call. Null if there is no work, or none before a result.
  const Step* plan();
  // Takes the result of the oldest planned step. The events are valid until the next call.
  std::span<const TokenEvent> complete(const StepResult& result);

  // The requests that plan() has started for the first time since forget_started().
  std::span<const StartEvent> started() const { return started_; }
  void forget_started() { started_.clear(); }

  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  // The share of the pages that running requests hold.
  double cache_usage() const { return 1 - 1.0 * cache_.available_pages() / limits_.pages; }
  bool idle() const { return running_.empty() && waiting_.empty(); }
  int steps_in_flight() const { return static_cast<int>(planned_ - completed_); }
  const StepSummary& last_completed() const { return last_completed_; }
  const SchedulerCounts& counts() const { return counts_; }
  const CacheAccounts& cache() const { return cache_; }

 private:
  struct Job {
    RequestId id = 0;
    Request request;
    std::vector<int32_t> tokens;  // the prompt, moved here, then the reply
    int token_limit = 0;
    Holding holding;
    int steps_in_flight = 0;
    int unseen_tokens = 0;  // that those steps sample, drafts aside
    int last_scored = 0;    // position
    bool started = false;
    bool finished = false;

    int known_tokens() const { return static_cast<int>(tokens.size()); }
    bool replying() const;
    int rows_ready() const;
  };

  // A job's rows in one step.
  struct Share {
    Job* job = nullptr;
    int position = 0;
    int rows = 0;
    int outputs = 0;
    int drafts = 0;
    std::array<int32_t, kMaxShortRows> draft_tokens{};
  };

  struct Batch {
    std::vector<Share> shares;
    StepSummary summary;
    int rows_left = 0;
    int outputs_left = 0;
  };

  bool make_room_for_replies();
  void preempt_youngest();
  bool start_next();
  void add_share(Batch& batch, Job& job);
  void add_drafts(Batch& batch, Share& share);
  void write_step(Batch& batch);
  void write_sequence(const Share& share);
  void take_score(Job& job, int position, float logprob);
  void take_token(Job& job, int32_t token, float logprob);
  void retire_finished();

  Limits limits_;
  int vocabulary_;
  CacheAccounts cache_;
  std::deque<std::unique_ptr<Job>> waiting_;
  std::vector<std::unique_ptr<Job>> running_;  // oldest first
  RequestId next_id_ = 0;

  std::array<Batch, kMaxStepsInFlight> batches_;  // a ring
  int64_t planned_ = 0;
  int64_t completed_ = 0;
  Step step_;
  std::vector<StartEvent> started_;
  std::vector<TokenEvent> events_;
  StepSummary last_completed_;
  SchedulerCounts counts_;
};

}  // namespace strait
