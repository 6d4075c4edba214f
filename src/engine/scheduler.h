#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/cache_accounts.h"
#include "engine/engine_load.h"
#include "engine/job.h"
#include "engine/job_queue.h"
#include "engine/policy.h"
#include "engine/request.h"
#include "engine/round_prices.h"
#include "plan/step.h"

namespace strait {

struct StepSummary {
  StepShape shape;
  int prefill_rows = 0;  // of prompts, and of replies that are computed again
};

// Turns requests into steps, and the steps' results into tokens; docs/scheduling.md has the rules.
// It holds no tensors. A step allocates only to preempt, or to pass the largest load so far.
class Scheduler {
 public:
  // The next step may be planned before the result of this one is in, but not the one after.
  static constexpr int kMaxStepsInFlight = 2;

  Scheduler(const Limits& limits, int vocabulary, const Policy& policy);

  // Fails as check_request() does.
  RequestId add(Request request);
  // No more events come for it. A request that is already over is ignored.
  void cancel(RequestId id);

  // The next step, valid until the next call. Null if there is no work, or none before a result.
  const Step* plan();
  // Takes the result of the oldest planned step. The events are valid until the next call, and
  // their `top` as long as the result.
  std::span<const TokenEvent> complete(const StepResult& result);

  // The requests that plan() has started for the first time since forget_started().
  std::span<const StartEvent> started() const { return started_; }
  void forget_started() { started_.clear(); }

  void clear_prefix_cache() { cache_.clear(); }

  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return waiting_.size(); }
  // The share of the pages that running requests hold.
  double cache_usage() const { return 1 - 1.0 * cache_.available_pages() / limits_.pages; }
  bool idle() const { return jobs_.empty() && steps_in_flight() == 0; }
  int steps_in_flight() const { return static_cast<int>(planned_ - completed_); }
  const StepSummary& last_completed() const { return last_completed_; }
  const SchedulerCounts& counts() const { return counts_; }
  const CacheAccounts& cache() const { return cache_; }
  const Policy& policy() const { return policy_; }

 private:
  // Buffers with room for a whole context, which a job has only while it runs.
  struct Seat {
    std::vector<int32_t> tokens;
    Holding holding;
    std::unique_ptr<PromptLookup> lookup;
  };

  // A job's rows in one step.
  struct Share {
    Job* job = nullptr;  // null once it has ended
    int position = 0;
    int rows = 0;
    int outputs = 0;
    int scores = 0;  // the first of the outputs
    int drafts = 0;
    std::array<int32_t, kMaxDrafts> draft_tokens{};
    bool looked_up = false;  // its drafts, which otherwise are the head's
    int32_t draft_row = kNoRow;

    // While drafts are chosen.
    int most_drafts = 0;
    int wanted_drafts = 0;
    double chance = 0;  // that one more than those is accepted
    double stake = 0;   // what those cost; see DraftBudget

    // A lookup behind a step in flight leads only to a wait.
    bool only_waits() const { return looked_up && job->unseen_tokens > 0; }
  };

  struct Batch {
    std::vector<Share> shares;
    StepSummary summary;
    int rows_left = 0;
    int outputs_left = 0;

    int context() const;  // the mean of the shares' positions
  };

  // Who runs, in admission.cc.
  bool make_room_for_replies();
  bool admit();
  bool follow_a_leader(Job& job, int cached);
  bool try_start(Job& job, CacheAccounts::Hit hit);
  void stop(Job& job, bool will_return);
  void preempt_least_urgent();
  void end(Job& job);

  // What a step holds.
  void add_replies(Batch& batch);
  std::pair<int, int> room_for_prompts(const Batch& batch) const;
  void rest_replies(Batch& batch, int count);
  int rows_beside_replies() const;
  void add_prompts(Batch& batch);
  static void add_share(Batch& batch, Job& job);
  void write_step(Batch& batch);
  void write_sequence(Share& share, int& draft_rows);

  // How far to guess, in drafting.cc.
  void plan_drafts(Batch& batch, int plain_replies);
  void find_drafts(Share& share) const;
  bool needs_rare_tokens(const Batch& batch) const;
  void choose_depths(Batch& batch, const RoundPrices& prices) const;
  static void pay_for_drafts(const Batch& batch, const RoundPrices& prices);
  void add_drafts(Batch& batch, Share& share);
  void take_drafts(const Share& share, const StepResult& result, int accepted);

  // What comes of it.
  void take_outputs(const Share& share, const StepResult& result, int first_output, int accepted);
  Finish take_token(Job& job, int32_t token);

  Limits limits_;
  int vocabulary_;
  Policy policy_;
  CacheAccounts cache_;
  std::unordered_map<RequestId, Job> jobs_;
  JobQueue waiting_;
  std::vector<Job*> running_;  // most urgent first
  std::vector<Seat> free_seats_;
  SharedTokens::weak_type last_prompt_;
  RequestId next_id_ = 0;

  std::array<Batch, kMaxStepsInFlight> batches_;  // a ring
  std::vector<std::pair<int, Job*>> prompts_;     // the rows that each needs soon
  int64_t planned_ = 0;
  int64_t completed_ = 0;
  int next_to_rest_ = 0;
  Step step_;
  std::vector<StartEvent> started_;
  std::vector<TokenEvent> events_;
  StepSummary last_completed_;
  SchedulerCounts counts_;
};

}  // namespace strait
