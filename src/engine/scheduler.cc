#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace strait {

// Whether all that is left to run is the token sampled last.
bool Scheduler::Job::replying() const {
  const int length = known_tokens() + unseen_tokens;
  return length > request.sampling.prompt_length && holding.length == length - 1;
}

int Scheduler::Job::rows_ready() const {
  if (finished) return 0;
  if (request.score) return known_tokens() - 1 - holding.length;
  // A draft source has to see the token that it goes on from.
  if (request.drafts && unseen_tokens > 0) return 0;
  const int length = known_tokens() + unseen_tokens;
  return length < token_limit ? length - holding.length : 0;
}

Scheduler::Scheduler(const Limits& limits, int vocabulary, bool recurrent)
    : limits_(limits), vocabulary_(vocabulary), cache_(limits, recurrent) {
  running_.reserve(limits.sequences);
  for (Batch& batch : batches_) batch.shares.reserve(limits.sequences);
  step_.sequences.reserve(limits.sequences);
  step_.tokens.reserve(limits.rows);
  step_.pages.reserve(limits.pages);
  step_.targets.reserve(limits.outputs);
  step_.saves.reserve(limits.sequences);
  started_.reserve(2 * limits.sequences);
  events_.reserve(limits.outputs);
}

RequestId Scheduler::add(Request request) {
  check_request(request, limits_.context, vocabulary_);
  auto job = std::make_unique<Job>();
  job->id = next_id_++;
  job->tokens = std::move(request.prompt);
  const int length = job->known_tokens();
  job->token_limit =
      length + (request.score ? 0 : std::min(request.max_tokens, limits_.context - length));
  job->tokens.reserve(job->token_limit);
  job->holding.pages.reserve(pages_for(job->token_limit));
  request.sampling.prompt_length = length;
  request.conversation = request.conversation && !request.score;
  job->request = std::move(request);
  waiting_.push_back(std::move(job));
  return waiting_.back()->id;
}

void Scheduler::cancel(RequestId id) {
  std::erase_if(waiting_, [id](const auto& job) { return job->id == id; });
  for (const auto& job : running_) {
    if (job->id == id) job->finished = true;
  }
  retire_finished();
}

const Step* Scheduler::plan() {
  if (steps_in_flight() == kMaxStepsInFlight || !make_room_for_replies()) return nullptr;
  Batch& batch = batches_[planned_ % kMaxStepsInFlight];
  batch.shares.clear();
  batch.rows_left = limits_.rows;
  batch.outputs_left = limits_.outputs;

  for (const auto& job : running_) {
    if (job->replying()) add_share(batch, *job);
  }
  for (Share& share : batch.shares) add_drafts(batch, share);
  for (const auto& job : running_) {
    if (!job->replying()) add_share(batch, *job);
  }
  while (batch.rows_left > 0 && batch.outputs_left > 0 && start_next()) {
    add_share(batch, *running_.back());
  }
  if (batch.shares.empty()) return nullptr;

  write_step(batch);
  ++planned_;
  return &step_;
}

// False if it has to wait for the step in flight, which may still free pages.
bool Scheduler::make_room_for_replies() {
  size_t index = 0;
  while (index < running_.size()) {
    Job& job = *running_[index];
    if (job.rows_ready() == 0 || cache_.grow(job.holding, job.holding.length + 1)) {
      ++index;
    } else if (steps_in_flight() > 0) {
      return false;
    } else {
      preempt_youngest();
    }
  }
  return true;
}

void Scheduler::preempt_youngest() {
  cache_.release(running_.back()->holding);
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  ++counts_.preemptions;
}

bool Scheduler::start_next() {
  if (waiting_.empty() || std::ssize(running_) == limits_.sequences) return false;
  Job& job = *waiting_.front();
  const bool conversation = job.request.conversation;
  const auto is_ending_turn = [](const auto& other) {
    return other->finished && other->request.conversation;
  };
  if (conversation && std::ranges::any_of(running_, is_ending_turn)) return false;
  if (!cache_.open(job.holding, job.tokens, conversation)) return false;
  if (conversation && job.request.shared_prefix > job.holding.length) {
    cache_.add_snapshot_slot(job.holding);
  }
  if (!std::exchange(job.started, true)) started_.push_back({job.id, job.holding.length});
  counts_.reused_tokens += job.holding.length;
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

void Scheduler::add_share(Batch& batch, Job& job) {
  const int ready = job.rows_ready();
  int rows = std::min(ready, batch.rows_left);
  if (job.holding.after_drafts) rows = std::min(rows, kMaxShortRows);
  if (job.request.score) rows = std::min(rows, batch.outputs_left);
  if (rows == 0 || batch.outputs_left == 0) return;

  const int outputs = job.request.score ? rows : static_cast<int>(rows == ready);
  batch.shares.push_back({&job, job.holding.length, rows, outputs});
  batch.rows_left -= rows;
  batch.outputs_left -= outputs;
}

// Drafts take only what is spare: they preempt nobody.
void Scheduler::add_drafts(Batch& batch, Share& share) {
  Job& job = *share.job;
  const int room = std::min({limits_.drafts, batch.rows_left, batch.outputs_left,
                             job.token_limit - job.known_tokens() - 1});
  if (!job.request.drafts || room <= 0) return;
  const int count =
      job.request.drafts->propose(job.tokens, std::span(share.draft_tokens).first(room));
  if (!cache_.grow(job.holding, job.known_tokens() + count)) return;
  share.drafts = count;
  share.rows += count;
  share.outputs += count;
  batch.rows_left -= count;
  batch.outputs_left -= count;
}

void Scheduler::write_step(Batch& batch) {
  step_.sequences.clear();
  step_.tokens.clear();
  step_.pages.clear();
  step_.targets.clear();
  step_.saves.clear();
  std::ranges::partition(batch.shares,
                         [](const Share& share) { return share.rows <= kMaxShortRows; });

  int64_t cached = 0;
  int prefill_rows = 0;
  for (const Share& share : batch.shares) {
    cached += share.position;
    if (!share.job->replying()) prefill_rows += share.rows;
    write_sequence(share);
  }
  batch.summary = {shape_of(step_), prefill_rows};
  batch.summary.shape.context = static_cast<int>(cached / std::ssize(batch.shares));
  counts_.prefill_rows += prefill_rows;
}

void Scheduler::write_sequence(const Share& share) {
  Job& job = *share.job;
  Holding& holding = job.holding;
  const int position = share.position;
  const int sure_rows = share.rows - share.drafts;
  Sequence sequence{.slot = holding.slot,
                    .position = position,
                    .first_row = static_cast<int32_t>(step_.tokens.size()),
                    .rows = share.rows,
                    .drafts = share.drafts,
                    .first_page = static_cast<int32_t>(step_.pages.size()),
                    .first_output = static_cast<int32_t>(step_.targets.size()),
                    .outputs = share.outputs,
                    .sampling = job.request.sampling};

  if (job.unseen_tokens > 0) {
    sequence.position = kSlotLength;
    step_.tokens.push_back(kLastSampled);
  } else {
    std::copy_n(job.tokens.begin() + position, sure_rows, std::back_inserter(step_.tokens));
  }
  std::copy_n(share.draft_tokens.begin(), share.drafts, std::back_inserter(step_.tokens));
  std::copy_n(holding.pages.begin(), pages_for(position + share.rows),
              std::back_inserter(step_.pages));
  for (int i = 0; i < share.outputs; ++i) {
    step_.targets.push_back(job.request.score ? job.tokens[position + i + 1] : kNoTarget);
  }

  const int save_at = std::min(job.request.shared_prefix, job.request.sampling.prompt_length);
  if (holding.snapshot_slot != kNoSlot && save_at > position && save_at <= position + sure_rows) {
    sequence.first_save = static_cast<int32_t>(step_.saves.size());
    sequence.saves = 1;
    step_.saves.push_back({save_at - position, holding.snapshot_slot});
    holding.snapshot_length = save_at;
  }
  step_.sequences.push_back(sequence);

  holding.length += sure_rows;
  holding.after_drafts = share.drafts > 0;
  ++job.steps_in_flight;
  if (!job.request.score && share.outputs > 0) ++job.unseen_tokens;
}

std::span<const TokenEvent> Scheduler::complete(const StepResult& result) {
  const Batch& batch = batches_[completed_++ % kMaxStepsInFlight];
  last_completed_ = batch.summary;
  events_.clear();
  int output = 0;
  for (size_t index = 0; index < batch.shares.size(); ++index) {
    const Share& share = batch.shares[index];
    Job& job = *share.job;
    --job.steps_in_flight;
    if (job.request.score) {
      for (int i = 0; i < share.outputs; ++i) {
        take_score(job, share.position + i + 1, result.logprobs[output + i]);
      }
    } else if (share.outputs > 0) {
      const int accepted = share.drafts > 0 ? result.accepted[index] : 0;
      --job.unseen_tokens;
      job.holding.length += accepted;
      counts_.drafts += share.drafts;
      counts_.accepted_drafts += accepted;
      for (int i = output; i <= output + accepted; ++i) {
        take_token(job, result.tokens[i], result.logprobs[i]);
      }
    }
    output += share.outputs;
  }
  retire_finished();
  return events_;
}

void Scheduler::take_score(Job& job, int position, float logprob) {
  // After a preemption the prompt starts over, and what was reported is not reported again.
  if (job.finished || position <= job.last_scored) return;
  job.last_scored = position;
  job.finished = position == job.known_tokens() - 1;
  events_.push_back(
      {job.id, job.tokens[position], logprob, job.finished ? Finish::kMaxTokens : Finish::kNotYet});
}

void Scheduler::take_token(Job& job, int32_t token, float logprob) {
  // Tokens past the end are noted too: the cache holds them, and the next turn must know.
  job.tokens.push_back(token);
  if (job.finished) return;
  Finish finish = Finish::kNotYet;
  if (std::ranges::count(job.request.end_tokens, token) > 0) {
    finish = Finish::kEndToken;
  } else if (job.known_tokens() - job.request.sampling.prompt_length == job.request.max_tokens) {
    finish = Finish::kMaxTokens;
  } else if (job.known_tokens() == limits_.context) {
    finish = Finish::kContextFull;
  }
  job.finished = finish != Finish::kNotYet;
  events_.push_back({job.id, token, logprob, finish});
}

void Scheduler::retire_finished() {
  for (auto& job : running_) {
    if (!job->finished || job->steps_in_flight > 0) continue;
    if (job->request.conversation) {
      cache_.keep(std::move(job->holding), std::move(job->tokens));
    } else {
      cache_.release(job->holding);
    }
    job.reset();
  }
  std::erase(running_, nullptr);
}

}  // namespace strait
