// The part of the scheduler that starts, preempts and ends jobs.

#include <algorithm>
#include <utility>

#include "engine/request_check.h"
#include "engine/scheduler.h"

namespace strait {
namespace {

// A wait is in vain if the cache has no room for what was awaited, so a job gives up in the end.
constexpr int kMostWaits = 4;

}  // namespace

RequestId Scheduler::add(Request request) {
  check_request(request, limits_.context, vocabulary_);
  // Several replies to one prompt come in a row, and wait with one copy of it.
  SharedTokens prompt = last_prompt_.lock();
  std::vector<int32_t> tokens = std::move(request.prompt);
  if (prompt == nullptr || *prompt != tokens) {
    last_prompt_ = prompt = std::make_shared<const std::vector<int32_t>>(std::move(tokens));
  }
  const RequestId id = next_id_++;
  const auto added = jobs_.try_emplace(id, id, std::move(request), std::move(prompt),
                                       limits_.context, vocabulary_);
  waiting_.push(added.first->second);
  return id;
}

void Scheduler::cancel(RequestId id) {
  if (const auto found = jobs_.find(id); found != jobs_.end()) end(found->second);
}

// False if it has to wait for the step in flight, which may still free pages.
bool Scheduler::make_room_for_replies() {
  size_t index = 0;
  while (index < running_.size()) {
    Job& job = *running_[index];
    if (job.rows_ready() == 0 ||
        cache_.grow(job.holding, job.holding.length + job.drafting.unseen + 1)) {
      ++index;
    } else if (steps_in_flight() > 0) {
      return false;
    } else {
      preempt_least_urgent();
    }
  }
  return true;
}

// False if it has started nothing and has to wait for the step in flight, to preempt a job in it.
bool Scheduler::admit() {
  bool started_any = false;
  while (Job* job = waiting_.front()) {
    const bool may_preempt =
        !running_.empty() && running_.back()->request.priority > job->request.priority;
    const bool has_seat = running() < limits_.sequences;
    if (!has_seat && !may_preempt) break;

    const CacheAccounts::Hit hit = cache_.look_up(job->reusable());
    if (follow_a_leader(*job, hit.resume.length)) continue;
    if (has_seat && try_start(*job, hit)) {
      started_any = true;
    } else if (!may_preempt || started_any) {
      break;  // what this step copies from is held now, and may be all that is missing
    } else if (steps_in_flight() > 0) {
      return false;
    } else {
      preempt_least_urgent();
    }
  }
  return true;
}

// Sets the job aside if a running one, at least as urgent, is about to compute its next tokens.
bool Scheduler::follow_a_leader(Job& job, int cached) {
  const std::span<const int32_t> wanted = job.reusable().tokens;
  int longest = cached + kLeastWorthSaving - 1;
  if (!cache_.caching() || job.waits == kMostWaits) return false;

  Job* leader = nullptr;
  for (Job* other : running_) {
    if (other->request.priority > job.request.priority || longest >= std::ssize(wanted)) break;
    const std::span<const int32_t> offered = other->key().tokens;
    // One token tells most apart, however long a cached start they share.
    if (other->replying() || longest >= std::ssize(offered) ||
        offered[longest] != wanted[longest] || other->cache_root != job.cache_root) {
      continue;
    }
    const int common =
        static_cast<int>(std::ranges::mismatch(wanted, offered).in1 - wanted.begin());
    if (common > std::max(longest, other->holding.length)) {
      longest = common;
      leader = other;
    }
  }
  if (leader == nullptr) return false;
  leader->holding.save_points.add_awaited(longest);
  waiting_.follow(job, *leader, longest);
  ++job.waits;
  return true;
}

bool Scheduler::try_start(Job& job, CacheAccounts::Hit hit) {
  // A page is left for each reply that will need one, or it would preempt this job at once.
  const auto growing = std::ranges::count_if(running_, [](const Job* other) {
    return std::ssize(other->holding.pages) < pages_for(other->token_limit - 1);
  });
  if (!cache_.can_open(hit, job.known_tokens(), static_cast<int>(growing))) {
    if (!running_.empty()) return false;
    // It needs every page, so none is left to copy from.
    hit = cache_.look_up(job.reusable().up_to(hit.resume.length / kPageTokens * kPageTokens));
    if (!cache_.can_open(hit, job.known_tokens(), 0)) hit = {};
  }

  if (free_seats_.empty()) {
    Seat& seat = free_seats_.emplace_back();
    seat.tokens.reserve(limits_.context);
    seat.holding.pages.reserve(pages_for(limits_.context));
    if (policy_.lookup_match > 0)
      seat.lookup = std::make_unique<PromptLookup>(policy_.lookup_match);
  }
  Seat& seat = free_seats_.back();
  job.tokens = std::move(seat.tokens);
  job.tokens.assign(job.waiting_tokens->begin(), job.waiting_tokens->end());
  job.waiting_tokens.reset();
  job.holding = std::move(seat.holding);
  job.drafting.lookup = std::move(seat.lookup);
  if (job.drafting.lookup) job.drafting.lookup->start(job.known_tokens());
  job.drafting.proposed = 0;
  free_seats_.pop_back();

  const int cached = hit.resume.length;
  cache_.open(job.holding, hit, job.known_tokens(), job.request.fork_points, step_);
  // Scoring comes in batches that cannot reuse each other, so it gets no saves of its own.
  const bool saves = cache_.caching() && policy_.recurrent && !job.request.score;
  job.holding.save_points.choose(saves ? job.prompt_length() : 0, cached, hit.parting,
                                 saves ? job.request.fork_points : std::span<const int>());

  waiting_.erase(job);
  running_.insert(std::ranges::upper_bound(running_, job.urgency(), {}, &Job::urgency), &job);
  if (!std::exchange(job.started, true)) {
    started_.push_back({job.id, cached});
    counts_.prompt_tokens += job.prompt_length();
    counts_.cached_tokens += cached;
  }
  return true;
}

void Scheduler::stop(Job& job, bool will_return) {
  cache_.close(job.holding, job.key(), will_return);
  if (will_return) job.waiting_tokens = std::make_shared<const std::vector<int32_t>>(job.tokens);
  free_seats_.push_back(
      {std::move(job.tokens), std::move(job.holding), std::move(job.drafting.lookup)});
  std::erase(running_, &job);
  waiting_.wake_followers(job, INT32_MAX);
}

void Scheduler::preempt_least_urgent() {
  Job& job = *running_.back();
  stop(job, true);
  waiting_.push(job);
  ++counts_.preemptions;
}

// Its room is free at once: whoever takes it runs after the steps in flight.
void Scheduler::end(Job& job) {
  if (job.running()) {
    stop(job, false);
    for (Batch& batch : batches_) {
      const auto share = std::ranges::find(batch.shares, &job, &Share::job);
      if (share != batch.shares.end()) share->job = nullptr;
    }
  } else {
    waiting_.erase(job);
  }
  jobs_.erase(RequestId{job.id});
}

}  // namespace strait
