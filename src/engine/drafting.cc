// The part of the scheduler that decides how far each reply guesses; see docs/speculation.md.

#include <algorithm>
#include <utility>

#include "engine/scheduler.h"

namespace strait {
namespace {

// Looked-up drafts are free and go further, so they are preferred to the head's while they are
// accepted this often.
constexpr double kTrustedLookup = 0.6;

// Drafts make replies end at different times, and the last run in emptier steps. So among several
// replies they must bring this many times their cost.
constexpr double kMarginOfABatch = 1.15;

// A round goes deeper while it costs less than this share of the budget. It leaves as much to each
// of the two that may be planned before its result is known.
constexpr double kShareOfARound = 1.0 / 3;

const Acceptance& acceptance_of(const Job& job, bool looked_up) {
  return looked_up ? job.drafting.of_lookup : job.drafting.of_head;
}

}  // namespace

// The batch holds the replies' rows, and nothing else yet. Drafts take only what is spare: they
// preempt nobody.
void Scheduler::plan_drafts(Batch& batch, int plain_replies) {
  if (limits_.drafts == 0) return;
  for (Share& share : batch.shares) find_drafts(share);
  step_.drafts_rare_tokens = needs_rare_tokens(batch);
  const RoundPrices prices(policy_.costs, step_.drafts_rare_tokens,
                           static_cast<int>(batch.shares.size()), plain_replies, batch.context());
  choose_depths(batch, prices);
  pay_for_drafts(batch, prices);
  for (Share& share : batch.shares) {
    add_drafts(batch, share);
    step_.draft_passes = std::max(step_.draft_passes, share.job->drafting.proposed);
  }
  for (const Share& share : batch.shares) {
    Job& job = *share.job;
    const int end = job.most_tokens() + share.drafts + step_.draft_passes - 1;
    if (job.drafting.proposed > 0 && (end > limits_.context || !cache_.grow(job.holding, end))) {
      job.drafting.proposed = 0;
    }
  }
}

// While a step is in flight, a lookup only shows that the next one is worth waiting for.
void Scheduler::find_drafts(Share& share) const {
  const Job& job = *share.job;
  DraftSource* source = job.request.drafts ? job.request.drafts.get() : job.drafting.lookup.get();
  int found = 0;
  if (source != nullptr &&
      (policy_.draft_passes == 0 || job.drafting.of_lookup.chance() >= kTrustedLookup)) {
    found = source->propose(job.tokens, std::span(share.draft_tokens).first(limits_.drafts));
  }
  share.looked_up = found > 0;
  // The head's are for the step after this one.
  const int left = job.token_limit - job.known_tokens() - job.unseen_tokens - (found > 0 ? 1 : 2);
  share.most_drafts = std::min(found > 0 ? found : policy_.draft_passes, left);
  share.chance = acceptance_of(job, share.looked_up).chance();
}

// Whether the replies' latest tokens hold enough of them to make up for the larger head.
bool Scheduler::needs_rare_tokens(const Batch& batch) const {
  constexpr int kLatest = 64;
  constexpr int kMostIgnored = 2;
  if (policy_.rare_tokens.count() == 0) return false;
  int64_t excess = 0;
  for (const Share& share : batch.shares) {
    const std::span<const int32_t> tokens = share.job->tokens;
    excess +=
        std::ranges::count_if(tokens.last(std::min<size_t>(tokens.size(), kLatest)),
                              [&](int32_t token) { return policy_.rare_tokens.holds(token); }) -
        kMostIgnored;
  }
  return excess > 0;
}

// Goes one draft deeper at a time, with the replies whose chance is worth a row, for as long as
// that raises the step's tokens a second and their budgets last.
void Scheduler::choose_depths(Batch& batch, const RoundPrices& prices) const {
  const auto replies = static_cast<int>(batch.shares.size());
  const double margin = replies > 1 ? kMarginOfABatch : 1;
  const int most_drafts = std::min(batch.rows_left, batch.outputs_left);
  double budgets = 0;
  for (const Share& share : batch.shares) budgets += share.job->drafting.budget.tokens();

  // A new reply, or one with a run of bad luck, can draw on the mean budget.
  const auto can_afford = [&](const Share& share, double price) {
    // Behind a step in flight, a lookup is judged as it will be once the wait is paid for.
    const double budget = std::max(share.job->drafting.budget.tokens(), budgets / replies) -
                          (share.only_waits() ? margin * prices.wait() / replies : 0);
    return share.stake <= kShareOfARound * budget &&
           share.stake + margin * (prices.entry() + price) / replies <= budget;
  };

  int drafts = 0;
  double tokens = replies;
  double added = prices.entry();  // which is weighed last, against all the drafts
  for (int depth = 0; depth < limits_.drafts; ++depth) {
    for (const bool looked_up : {true, false}) {
      const auto price_of = [&](int count) {
        const double of_lookup = depth == 0 ? prices.wait() : 0;
        return prices.rows(drafts, count) + (looked_up ? of_lookup : prices.pass(count));
      };
      const double speed_up = tokens / (replies + added);
      const double least_chance = speed_up * prices.rows(drafts, replies) / replies;
      const double price_of_all = price_of(replies);
      const auto goes_on = [&](const Share& share) {
        return share.looked_up == looked_up && share.wanted_drafts == depth &&
               share.most_drafts > depth && share.chance > least_chance &&
               can_afford(share, price_of_all);
      };
      int count = 0;
      double gain = 0;
      for (const Share& share : batch.shares) {
        if (!goes_on(share) || drafts + count == most_drafts) continue;
        ++count;
        gain += share.chance;
      }
      if (count == 0) continue;
      const double price = price_of(count);
      if (gain <= margin * speed_up * price || margin * (added + price) > budgets) continue;

      drafts += count;
      tokens += gain;
      added += price;
      const double stake = margin * price / count;
      for (Share& share : batch.shares) {
        if (!goes_on(share) || count-- <= 0) continue;
        share.stake += stake;
        ++share.wanted_drafts;
        share.chance *= acceptance_of(*share.job, looked_up).chance();
      }
    }
  }
  if (drafts == 0) return;
  for (Share& share : batch.shares) {
    share.stake += prices.entry() * share.wanted_drafts / drafts;
    if (tokens <= replies + added) share.wanted_drafts = 0;
  }
}

// What a reply cannot pay, the others pay at once, in proportion. A debt would end with the reply,
// and let the same surplus be lent again.
void Scheduler::pay_for_drafts(const Batch& batch, const RoundPrices& prices) {
  const auto waits = [](const Share& share) {
    return share.wanted_drafts > 0 && share.only_waits();
  };
  const auto waiting = static_cast<double>(std::ranges::count_if(batch.shares, waits));
  double debts = 0;
  double surplus = 0;
  for (const Share& share : batch.shares) {
    DraftBudget& budget = share.job->drafting.budget;
    if (share.wanted_drafts > 0) budget.pay(waits(share) ? prices.wait() / waiting : share.stake);
    debts += std::max(-budget.tokens(), 0.0);
    surplus += std::max(budget.tokens(), 0.0);
  }
  if (debts == 0 || debts > surplus) return;
  for (const Share& share : batch.shares) {
    DraftBudget& budget = share.job->drafting.budget;
    budget.pay(budget.tokens() < 0 ? budget.tokens() : budget.tokens() * debts / surplus);
  }
}

// Checks what was looked up just now, or else what the head proposed in the step before.
void Scheduler::add_drafts(Batch& batch, Share& share) {
  Job& job = *share.job;
  Job::Drafting& drafting = job.drafting;
  int count = std::exchange(drafting.proposed, share.looked_up ? 0 : share.wanted_drafts);
  drafting.looks_up = share.looked_up && share.wanted_drafts > 0;
  share.looked_up = drafting.looks_up && job.unseen_tokens == 0;
  if (share.looked_up) {
    count = share.wanted_drafts;
  } else {
    for (int i = 0; i < count; ++i) {
      share.draft_tokens[i] = job.unseen_tokens > 0 ? proposed_draft(i) : drafting.proposals[i];
    }
  }

  count =
      std::min({count, batch.rows_left, batch.outputs_left, job.token_limit - job.most_tokens() - 1,
                job.steering.room_for_drafts(job.replied() + drafting.unseen)});
  if (count <= 0 || !cache_.grow(job.holding, job.most_tokens() + count)) return;
  share.drafts = count;
  share.rows += count;
  share.outputs += count;
  batch.rows_left -= count;
  batch.outputs_left -= count;
}

void Scheduler::take_drafts(const Share& share, const StepResult& result, int accepted) {
  Job& job = *share.job;
  Job::Drafting& drafting = job.drafting;
  drafting.unseen -= share.drafts;
  job.holding.length += accepted;
  if (job.unseen_tokens > 0) job.holding.folded += accepted;  // by the step that was planned ahead
  if (share.draft_row != kNoRow) {
    std::ranges::copy(result.drafts_of(share.draft_row, kMaxDrafts), drafting.proposals.begin());
  }
  (share.looked_up ? drafting.of_lookup : drafting.of_head).note_step(share.drafts, accepted);
  (share.looked_up ? drafting.of_head : drafting.of_lookup).note_step(0, 0);
  if (share.outputs > share.scores) {
    drafting.budget.note_step(accepted, policy_.costs.upkeep, /*alone=*/running_.size() == 1);
  }

  counts_.draft_rounds += share.drafts > 0 ? 1 : 0;
  counts_.drafts += share.drafts;
  counts_.accepted_drafts += accepted;
  for (int i = 0; i < accepted; ++i) ++counts_.accepted_at[i];
}

}  // namespace strait
