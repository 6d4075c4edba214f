#include "engine/simulated_engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "backend/reference/sampler.h"

namespace strait {
namespace {

void expect_sole_writers(const Step& step) {
  std::multiset<int32_t> pages(step.pages.begin(), step.pages.end());
  std::set<int32_t> slots;
  for (const Sequence& sequence : step.sequences) {
    EXPECT_TRUE(slots.insert(sequence.slot).second);
    for (const Save& save : step.saves_of(sequence)) EXPECT_TRUE(slots.insert(save.slot).second);
    if (sequence.position == kSlotLength) continue;
    const int last = pages_for(sequence.position + sequence.rows) - 1;
    for (int index = sequence.position / kPageTokens; index <= last; ++index) {
      EXPECT_EQ(pages.count(step.pages[sequence.first_page + index]), 1);
    }
  }
  // A GPU makes a step's copies all at once.
  for (const auto* copies : {&step.page_copies, &step.slot_copies}) {
    for (const CacheCopy& copy : *copies) {
      EXPECT_EQ(std::ranges::count(*copies, copy.to, &CacheCopy::to), 1);
      EXPECT_EQ(std::ranges::count(*copies, copy.to, &CacheCopy::from), 0);
    }
  }
}

uint64_t first_hash(const Sampling& sampling) {
  return random_bits(sampling.seed, sampling.prompt_length);
}

std::vector<float> logits_of(uint64_t hash) {
  std::vector<float> logits(SimulatedEngine::kVocabulary);
  for (int token = 0; token < std::ssize(logits); ++token)
    logits[token] = -random_unit(hash, token);
  return logits;
}

void sample(const Step& step, const Sequence& sequence, int output, uint64_t hash,
            StepResult& result) {
  const std::vector<float> logits = logits_of(hash);
  const std::vector<float> steered = reference::steer(logits, step, sequence, output);
  const auto best = std::ranges::max_element(steered);
  EXPECT_GT(*best, -INFINITY) << "no token is left";
  const int32_t target = step.targets[output];
  const int32_t token = target != kNoTarget ? target : static_cast<int32_t>(best - steered.begin());
  result.tokens[output] = token;
  result.logprobs[output] = logits[token];
  if (sequence.top_logprobs == 0) return;
  result.ranks[output] = static_cast<int32_t>(
      1 + std::ranges::count_if(logits, [&](float logit) { return logit > logits[token]; }));
  int place = output * kMaxTopLogprobs;
  for (const int32_t likely : reference::likeliest(logits, sequence.top_logprobs)) {
    result.top[place++] = {likely, logits[likely]};
  }
}

}  // namespace

SimulatedEngine::SimulatedEngine(const Limits& limits, const Policy& policy, int steps_in_flight)
    : limits_(limits),
      steps_in_flight_(steps_in_flight),
      scheduler_(limits, kVocabulary, policy),
      cells_(static_cast<size_t>(limits.pages) * kPageTokens, kUnknown),
      slots_(limits.slots) {}

std::span<const TokenEvent> SimulatedEngine::step() {
  scheduler_.forget_started();
  while (scheduler_.steps_in_flight() < steps_in_flight_) {
    const Step* step = scheduler_.plan();
    if (step == nullptr) break;
    check_step(*step, limits_, kVocabulary, scheduler_.policy().draft_passes);
    expect_sole_writers(*step);
    copy(*step);
    StepResult& result = results_.emplace_back();
    result.resize(static_cast<int>(step->targets.size()), static_cast<int>(step->sequences.size()));
    for (const Sequence& sequence : step->sequences) {
      run(*step, sequence, result);
      if (sequence.draft_row != kNoRow) propose(*step, sequence, result);
    }
    steps_.push_back(*step);
  }
  if (results_.empty()) {
    if (!scheduler_.idle()) throw std::logic_error("the scheduler is stuck");
    return {};
  }
  collected_ = std::move(results_.front());
  results_.pop_front();
  return scheduler_.complete(collected_);
}

void SimulatedEngine::copy(const Step& step) {
  for (const auto [from, to] : step.page_copies) {
    std::copy_n(&cells_[from * kPageTokens], kPageTokens, &cells_[to * kPageTokens]);
  }
  for (const auto [from, to] : step.slot_copies) slots_[to] = slots_[from];
}

void SimulatedEngine::run(const Step& step, const Sequence& sequence, StepResult& result) {
  const Policy& policy = scheduler_.policy();
  Slot& slot = slots_[sequence.slot];
  const int length = slot.progress.length;
  const int start = sequence.position == kSlotLength ? length : sequence.position;
  const int sure_rows = sequence.rows - sequence.drafts;
  if (policy.recurrent && start > 0) {
    ASSERT_TRUE(slot.progress.folded <= start && start <= length);
  }
  // A stand-in hides from check_step() how far the sequence reaches.
  const int end =
      start + sequence.rows + (sequence.draft_row != kNoRow ? step.draft_passes - 1 : 0);
  const bool is_last = &sequence == &step.sequences.back();
  ASSERT_LE(end, limits_.context);
  ASSERT_LE(sequence.first_page + pages_for(end),
            is_last ? std::ssize(step.pages) : (&sequence)[1].first_page);

  std::vector<int32_t> tokens;
  uint64_t hash = first_hash(sequence.sampling);
  for (int position = 0; position < end; ++position) {
    const int32_t page = step.pages[sequence.first_page + position / kPageTokens];
    int32_t& cell = cells_[page * kPageTokens + position % kPageTokens];
    const int row = position - start;
    if (row >= sequence.rows) {
      cell = kUnknown;  // the draft passes may write there
      continue;
    }
    if (row >= 0) cell = slot.progress.resolve(step.tokens[sequence.first_row + row]);
    ASSERT_GE(cell, 0) << "a token that no step has left";
    if (policy.recurrent && row < 0 && cell != slot.tokens[position]) FAIL() << "a foreign state";
    tokens.push_back(cell);
    hash = random_bits(hash, cell);
    if (row >= sequence.rows - sequence.outputs)
      sample(step, sequence, sequence.output_of(row), hash, result);
  }

  const auto sampled = [&](int row) { return result.tokens[sequence.output_of(row)]; };
  const int accepted =
      sequence.accepted_drafts([&](int row) { return tokens[start + row]; }, sampled);
  result.accepted[&sequence - step.sequences.data()] = accepted;
  for (const Save& save : step.saves_of(sequence)) {
    const int saved = start + save.after;
    slots_[save.slot] = {{tokens.begin(), tokens.begin() + saved}, {saved, saved}};
  }
  tokens.resize(start + sure_rows + accepted);
  const int32_t last_token = sequence.outputs > 0 ? sampled(sure_rows + accepted - 1) : kUnknown;
  slot = {tokens, {start + sure_rows + accepted, start + sure_rows, last_token}};
  slot.progress.drafts.fill(kUnknown);
}

void SimulatedEngine::propose(const Step& step, const Sequence& sequence, StepResult& result) {
  SlotProgress& progress = slots_[sequence.slot].progress;
  uint64_t hash = first_hash(sequence.sampling);
  for (const int32_t token : slots_[sequence.slot].tokens) hash = random_bits(hash, token);
  for (int pass = 0; pass < step.draft_passes; ++pass) {
    hash = random_bits(hash, progress.token_at(progress.length + pass));
    const std::vector<float> steered = reference::steer(
        logits_of(hash), step, sequence.in_draft_pass(progress.length), sequence.draft_row);
    const auto best = std::ranges::max_element(steered) - steered.begin();
    progress.drafts[pass] = result.drafts[sequence.draft_row * kMaxDrafts + pass] =
        static_cast<int32_t>((best + (random_unit(hash, kVocabulary) < right_share_ ? 0 : 1)) %
                             kVocabulary);
  }
}

std::vector<int32_t> text(int length, int kind) {
  std::vector<int32_t> tokens(length);
  for (int i = 0; i < length; ++i) {
    tokens[i] =
        static_cast<int32_t>((i == 0 ? kind : random_bits(kind, i)) % SimulatedEngine::kVocabulary);
  }
  return tokens;
}

}  // namespace strait
