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

void sample(const Step& step, const Sequence& sequence, int output, uint64_t hash,
            StepResult& result) {
  std::vector<float> logits(SimulatedEngine::kVocabulary);
  for (int token = 0; token < std::ssize(logits); ++token)
    logits[token] = -random_unit(hash, token);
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
      cells_(static_cast<size_t>(limits.pages) * kPageTokens),
      slots_(limits.slots) {}

std::span<const TokenEvent> SimulatedEngine::step() {
  scheduler_.forget_started();
  while (scheduler_.steps_in_flight() < steps_in_flight_) {
    const Step* step = scheduler_.plan();
    if (step == nullptr) break;
    check_step(*step, limits_, kVocabulary);
    expect_sole_writers(*step);
    copy(*step);
    StepResult& result = results_.emplace_back();
    result.resize(static_cast<int>(step->targets.size()), 0);
    for (const Sequence& sequence : step->sequences) run(*step, sequence, result);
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
  int32_t& accepted = result.accepted.emplace_back();
  const int length = static_cast<int>(slot.tokens.size());
  const int start = sequence.position == kSlotLength ? length : sequence.position;
  const int sure_rows = sequence.rows - sequence.drafts;
  if (policy.recurrent && start > 0) {
    ASSERT_FALSE(slot.after_drafts && sequence.rows > kMaxShortRows);
    ASSERT_TRUE(slot.folded <= start && start <= length);
  }

  std::vector<int32_t> tokens;
  uint64_t hash = random_bits(sequence.sampling.seed, sequence.sampling.prompt_length);
  int output = sequence.first_output;
  Cell* before = nullptr;
  for (int position = 0; position < start + sequence.rows; ++position) {
    const int32_t page = step.pages.at(sequence.first_page + position / kPageTokens);
    Cell& cell = cells_[page * kPageTokens + position % kPageTokens];
    const int row = position - start;
    if (row >= 0) cell = {step.tokens[sequence.first_row + row]};
    if (cell.token == kLastSampled) cell.token = slot.last_token;
    if (policy.recurrent && row < 0 && cell.token != slot.tokens[position]) {
      FAIL() << "a foreign state";
    }
    if (policy.lookahead > 0 && before != nullptr && row < sure_rows) {
      if (before->next == kUnknown) before->next = cell.token;
      if (before->next != cell.token) FAIL() << "an entry that was made for another next token";
    }
    before = &cell;
    tokens.push_back(cell.token);
    hash = random_bits(hash, cell.token);
    if (row >= sequence.rows - sequence.outputs) {
      sample(step, sequence, output, hash, result);
      cell.next = result.tokens[output++];
    }
  }

  while (accepted < sequence.drafts &&
         tokens[start + sure_rows + accepted] == result.tokens[sequence.first_output + accepted]) {
    ++accepted;
  }
  for (const Save& save : step.saves_of(sequence)) {
    const int saved = start + save.after;
    slots_[save.slot] = {{tokens.begin(), tokens.begin() + saved}, saved};
  }
  tokens.resize(start + sure_rows + accepted);
  const int32_t last_token =
      sequence.outputs > 0 ? result.tokens[output + accepted - sequence.drafts - 1] : 0;
  slot = {tokens, start + sure_rows, last_token, sequence.drafts > 0};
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
