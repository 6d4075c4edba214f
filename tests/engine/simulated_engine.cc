#include "engine/simulated_engine.h"

#include <gtest/gtest.h>

#include <set>

namespace strait {

SimulatedEngine::SimulatedEngine(const Limits& limits, bool recurrent, int steps_in_flight)
    : limits_(limits),
      recurrent_(recurrent),
      steps_in_flight_(steps_in_flight),
      scheduler_(limits, kVocabulary, recurrent),
      cells_(static_cast<size_t>(limits.pages) * kPageTokens),
      slots_(limits.slots) {}

std::span<const TokenEvent> SimulatedEngine::step() {
  while (scheduler_.steps_in_flight() < steps_in_flight_) {
    const Step* step = scheduler_.plan();
    if (step == nullptr) break;
    check_step(*step, limits_, kVocabulary);
    EXPECT_EQ(std::set(step->pages.begin(), step->pages.end()).size(), step->pages.size());
    std::set<int32_t> slots;
    StepResult& result = results_.emplace_back();
    for (const Sequence& sequence : step->sequences) {
      EXPECT_TRUE(slots.insert(sequence.slot).second);
      for (const Save& save : step->saves_of(sequence)) EXPECT_TRUE(slots.insert(save.slot).second);
      run(*step, sequence, result);
    }
    steps_.push_back(*step);
  }
  if (results_.empty()) {
    if (!scheduler_.idle()) throw std::logic_error("the scheduler is stuck");
    return {};
  }
  const auto events = scheduler_.complete(results_.front());
  results_.pop_front();
  return events;
}

void SimulatedEngine::run(const Step& step, const Sequence& sequence, StepResult& result) {
  Slot& slot = slots_[sequence.slot];
  const int length = static_cast<int>(slot.tokens.size());
  const int start = sequence.position == kSlotLength ? length : sequence.position;
  const int sure_rows = sequence.rows - sequence.drafts;
  ASSERT_FALSE(start > 0 && slot.after_drafts && sequence.rows > kMaxShortRows);
  ASSERT_TRUE(!recurrent_ || start == 0 || (slot.folded <= start && start <= length));

  std::vector<int32_t> tokens;
  uint64_t hash = sequence.sampling.seed;
  const size_t first_output = result.tokens.size();
  for (int position = 0; position < start + sequence.rows; ++position) {
    const int32_t page = step.pages.at(sequence.first_page + position / kPageTokens);
    int32_t& cell = cells_[page * kPageTokens + position % kPageTokens];
    const int row = position - start;
    if (row >= 0) cell = step.tokens[sequence.first_row + row];
    if (cell == kLastSampled) cell = slot.last_token;
    ASSERT_TRUE(!recurrent_ || row >= 0 || cell == slot.tokens[position]) << "a foreign state";
    tokens.push_back(cell);
    hash = random_bits(hash, cell);
    if (row >= sequence.rows - sequence.outputs) {
      const int32_t target = step.targets[result.tokens.size()];
      result.tokens.push_back(target == kNoTarget ? hash % kVocabulary : target);
      result.logprobs.push_back(-random_unit(hash, sequence.sampling.prompt_length));
    }
  }

  int accepted = 0;
  while (accepted < sequence.drafts &&
         tokens[start + sure_rows + accepted] == result.tokens[first_output + accepted]) {
    ++accepted;
  }
  result.accepted.push_back(accepted);
  for (const Save& save : step.saves_of(sequence)) {
    const int saved = start + save.after;
    slots_[save.slot] = {{tokens.begin(), tokens.begin() + saved}, saved};
  }
  tokens.resize(start + sure_rows + accepted);
  const int32_t last_token =
      sequence.outputs > 0 ? result.tokens.end()[accepted - sequence.drafts - 1] : 0;
  slot = {tokens, start + sure_rows, last_token, sequence.drafts > 0};
}

}  // namespace strait
