#include "engine/scheduler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

namespace strait {

Scheduler::Scheduler(const Limits& limits, int vocabulary, const Policy& policy)
    : limits_(limits), vocabulary_(vocabulary), policy_(policy), cache_(limits, policy) {
  const size_t sequences = limits.sequences;
  running_.reserve(sequences);
  free_seats_.reserve(sequences);
  prompts_.reserve(sequences);
  for (Batch& batch : batches_) batch.shares.reserve(sequences);
  step_.sequences.reserve(sequences);
  step_.tokens.reserve(limits.rows);
  step_.pages.reserve(limits.pages);
  step_.targets.reserve(limits.outputs);
  step_.saves.reserve(sequences * kMaxSaves);
  step_.page_copies.reserve(sequences);
  step_.slot_copies.reserve(sequences);
  started_.reserve(sequences * kMaxStepsInFlight);
  events_.reserve(limits.outputs);
}

const Step* Scheduler::plan() {
  // A job that sat out each step planned ahead would run at half the rate, so all wait with it.
  if (steps_in_flight() == kMaxStepsInFlight || std::ranges::any_of(running_, &Job::awaits_token) ||
      !make_room_for_replies()) {
    return nullptr;
  }
  step_.page_copies.clear();
  step_.slot_copies.clear();
  if (!admit()) return nullptr;

  Batch& batch = batches_[planned_ % kMaxStepsInFlight];
  batch.shares.clear();
  batch.rows_left = limits_.rows;
  batch.outputs_left = limits_.outputs;
  add_replies(batch);
  if (!batch.shares.empty()) batch.rows_left = std::min(batch.rows_left, rows_beside_replies());
  add_prompts(batch);
  if (batch.shares.empty()) return nullptr;

  write_step(batch);
  cache_.end_step();
  ++planned_;
  return &step_;
}

int Scheduler::Batch::context() const {
  int64_t cached = 0;
  for (const Share& share : shares) cached += share.position;
  return static_cast<int>(cached / std::ssize(shares));
}

void Scheduler::add_replies(Batch& batch) {
  step_.draft_passes = 0;
  for (Job* job : running_) {
    if (job->replying()) add_share(batch, *job);
  }
  if (batch.shares.empty()) return;

  const auto replies = static_cast<int>(batch.shares.size());
  const bool may_rest = std::ranges::all_of(running_, &Job::replying) &&
                        running_.front()->request.priority == running_.back()->request.priority;
  const int plain_replies =
      may_rest ? policy_.costs.quickest_batch(replies, batch.context()) : replies;
  // Drafts get only what the prompts leave, or they could keep one waiting until the replies end.
  const auto [rows, outputs] = room_for_prompts(batch);
  batch.rows_left -= rows;
  batch.outputs_left -= outputs;
  plan_drafts(batch, plain_replies);
  batch.rows_left += rows;
  batch.outputs_left += outputs;
  if (std::ranges::none_of(batch.shares, &Share::drafts))
    rest_replies(batch, replies - plain_replies);
}

// The most rows and outputs that they can take beside the batch's replies.
std::pair<int, int> Scheduler::room_for_prompts(const Batch& batch) const {
  const int most_rows = std::min(batch.rows_left, rows_beside_replies());
  int rows = 0;
  int outputs = 0;
  for (const Job* job : running_) {
    if (job->replying()) continue;
    const int ready = std::min(job->rows_ready(), most_rows);
    rows = std::min(rows + ready, most_rows);
    outputs = std::min(outputs + (job->scoring() ? ready : std::min(ready, 1)), rows);
  }
  return {rows, std::min(outputs, batch.outputs_left)};
}

// They sit this step out, and take turns at it.
void Scheduler::rest_replies(Batch& batch, int count) {
  if (count == 0) return;
  counts_.rests += count;
  const auto replies = static_cast<int>(batch.shares.size());
  for (int i = 0; i < count; ++i) {
    next_to_rest_ = (next_to_rest_ + 1) % replies;
    std::exchange(batch.shares[next_to_rest_].job, nullptr)->drafting.proposed = 0;
  }
  std::erase_if(batch.shares, [](const Share& share) { return share.job == nullptr; });
}

int Scheduler::rows_beside_replies() const {
  int context = 0;
  int prompts = waiting_.ready();
  for (const Job* job : running_) {
    if (job->replying()) continue;
    context = std::max(context, job->holding.length);
    ++prompts;
  }
  // Powers of two fill a GPU's last wave of blocks. The first halving waits until attention adds an
  // eighth, and after the third a step would only wait for the weights.
  const double slowdown =
      std::min(0.875 + static_cast<double>(context) / policy_.halving_context, 8.0);
  return policy_.rows_beside_replies * (prompts >= policy_.crowd ? 2 : 1) /
         static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::ceil(slowdown))));
}

// Prompts go by urgency. But if the first needs more than this step, those of its priority that
// need far less may take half of the step, shortest first.
void Scheduler::add_prompts(Batch& batch) {
  prompts_.clear();
  for (Job* job : running_) {
    if (job->replying() || job->rows_ready() == 0) continue;
    const std::optional<int> awaited = waiting_.first_awaited(*job);
    prompts_.emplace_back(awaited ? *awaited - job->holding.length : job->rows_ready(), job);
  }
  if (prompts_.empty()) return;

  const auto [first_need, first] = prompts_.front();
  const auto is_short = [&](const std::pair<int, Job*>& prompt) {
    return first_need > batch.rows_left && prompt.first <= first_need / 2 &&
           prompt.second->request.priority == first->request.priority;
  };
  std::ranges::sort(prompts_, {}, [&](const std::pair<int, Job*>& prompt) {
    return std::pair(is_short(prompt) ? prompt.first : INT32_MAX, prompt.second->urgency());
  });

  const int kept_rows = batch.rows_left - batch.rows_left / 2;
  const int kept_outputs = batch.outputs_left / 2;
  batch.rows_left -= kept_rows;
  batch.outputs_left -= kept_outputs;
  for (const auto& [need, job] : prompts_) {
    if (job == first) {
      batch.rows_left += kept_rows;
      batch.outputs_left += kept_outputs;
    }
    add_share(batch, *job);
  }
}

void Scheduler::add_share(Batch& batch, Job& job) {
  const int position = job.holding.length;
  // Each row from this one on is an output.
  const int first_output =
      std::max(position, job.scoring() ? job.scored_rows : job.known_tokens() - 1);
  const int rows =
      std::min({job.rows_ready(), batch.rows_left, first_output - position + batch.outputs_left});
  if (rows == 0) return;

  const int outputs = std::max(position + rows - first_output, 0);
  const int scores = std::clamp(job.prompt_length() - 1 - first_output, 0, outputs);
  batch.shares.push_back({&job, position, rows, outputs, scores});
  batch.rows_left -= rows;
  batch.outputs_left -= outputs;
}

void Scheduler::write_step(Batch& batch) {
  step_.sequences.clear();
  step_.tokens.clear();
  step_.pages.clear();
  step_.targets.clear();
  step_.saves.clear();
  step_.biases.clear();
  step_.masks.clear();
  std::ranges::partition(batch.shares,
                         [](const Share& share) { return share.rows <= kMaxShortRows; });

  int prefill_rows = 0;
  int draft_rows = 0;
  for (Share& share : batch.shares) {
    if (!share.job->replying()) prefill_rows += share.rows;
    write_sequence(share, draft_rows);
  }
  batch.summary = {shape_of(step_), prefill_rows};
  batch.summary.shape.context = batch.context();
  counts_.prefill_rows += prefill_rows;
}

void Scheduler::write_sequence(Share& share, int& draft_rows) {
  Job& job = *share.job;
  Holding& holding = job.holding;
  const bool prefill = !job.replying();
  const int position = share.position;
  const int sure_rows = share.rows - share.drafts;
  Sequence sequence{.slot = holding.slot,
                    .position = position,
                    .first_row = static_cast<int32_t>(step_.tokens.size()),
                    .first_page = static_cast<int32_t>(step_.pages.size()),
                    .first_output = static_cast<int32_t>(step_.targets.size()),
                    .first_save = static_cast<int32_t>(step_.saves.size()),
                    .top_logprobs = share.outputs > 0 ? job.request.top_logprobs : 0,
                    .sampling = job.request.sampling};
  // If there are too many, the highest are kept: those are the model's own.
  const std::vector<int32_t>& ends = job.request.end_tokens;
  std::copy_n(ends.rbegin(), std::min(ends.size(), sequence.end_tokens.size()),
              sequence.end_tokens.begin());
  if (share.outputs == 0) sequence.next_token = job.tokens[position + share.rows];

  if (job.unseen_tokens > 0) {
    sequence.position = kSlotLength;
    step_.tokens.push_back(kLastSampled);
  } else {
    std::copy_n(job.tokens.begin() + position, sure_rows, std::back_inserter(step_.tokens));
  }
  if (share.outputs > share.scores) {
    const int forbidden =
        share.drafts - job.steering.write(job.replied(), job.unseen_tokens + job.drafting.unseen,
                                          std::span(share.draft_tokens).first(share.drafts),
                                          sequence, step_);
    share.drafts -= forbidden;
    share.rows -= forbidden;
    share.outputs -= forbidden;
    ++job.unseen_tokens;
  }
  sequence.rows = share.rows;
  sequence.drafts = share.drafts;
  sequence.outputs = share.outputs;
  std::copy_n(share.draft_tokens.begin(), share.drafts, std::back_inserter(step_.tokens));

  int end = position + job.drafting.unseen + share.rows;
  job.drafting.unseen += share.drafts;
  if (job.drafting.proposed > 0) {
    sequence.draft_row = share.draft_row = draft_rows++;
    end += step_.draft_passes - 1;
  }
  step_.pages.insert(step_.pages.end(), holding.pages.begin(),
                     holding.pages.begin() + pages_for(end));
  const int first_scored = position + share.rows - share.outputs + 1;
  for (int i = 0; i < share.outputs; ++i) {
    step_.targets.push_back(i < share.scores ? job.tokens[first_scored + i] : kNoTarget);
  }

  holding.length = holding.folded = position + sure_rows;
  if (prefill) cache_.offer(holding, job.key(), position, step_);
  waiting_.wake_followers(job, holding.length);
  sequence.saves = static_cast<int32_t>(step_.saves.size()) - sequence.first_save;
  step_.sequences.push_back(sequence);
}

std::span<const TokenEvent> Scheduler::complete(const StepResult& result) {
  const Batch& batch = batches_[completed_++ % kMaxStepsInFlight];
  last_completed_ = batch.summary;
  events_.clear();
  int output = 0;
  for (size_t index = 0; index < batch.shares.size(); ++index) {
    const Share& share = batch.shares[index];
    if (share.job != nullptr) {
      take_outputs(share, result, output, share.drafts > 0 ? result.accepted[index] : 0);
    }
    output += share.outputs;
  }
  return events_;
}

void Scheduler::take_outputs(const Share& share, const StepResult& result, int first_output,
                             int accepted) {
  Job& job = *share.job;
  if (share.outputs > share.scores) --job.unseen_tokens;
  take_drafts(share, result, accepted);

  for (int i = 0; i < share.outputs - share.drafts + accepted; ++i) {
    const int output = first_output + i;
    TokenEvent& event =
        events_.emplace_back(TokenEvent{job.id, result.tokens[output], result.logprobs[output]});
    if (job.request.top_logprobs > 0) {
      event.rank = result.ranks[output];
      event.top = result.top_of(output, job.request.top_logprobs);
    }
    if (i < share.scores) {
      event.of_prompt = true;
      event.token = job.tokens[++job.scored_rows];
      if (job.request.max_tokens == 0 && !job.scoring()) event.finish = Finish::kMaxTokens;
    } else {
      event.finish = take_token(job, event.token);
    }
    if (event.finish == Finish::kFilterFailed) {
      event = {.request = job.id, .finish = event.finish, .failure = job.steering.failure()};
    }
    if (event.finish != Finish::kNotYet) {
      end(job);
      return;
    }
  }
}

Finish Scheduler::take_token(Job& job, int32_t token) {
  job.steering.accept(token);
  if (job.steering.failed()) return Finish::kFilterFailed;
  job.tokens.push_back(token);
  ++counts_.reply_tokens;
  if (std::ranges::count(job.request.end_tokens, token) > 0) return Finish::kEndToken;
  if (job.known_tokens() - job.prompt_length() == job.request.max_tokens) return Finish::kMaxTokens;
  return job.known_tokens() == limits_.context ? Finish::kContextFull : Finish::kNotYet;
}

}  // namespace strait
