#include "plan/step.h"

#include <gmock/gmock.h>

#include <functional>

#include "base/error.h"
#include "support/script.h"

namespace strait {
namespace {

constexpr int kVocabulary = 50;
constexpr Limits kLimits{
    .rows = 74, .sequences = 3, .outputs = 5, .drafts = 2, .context = 128, .pages = 6, .slots = 4};

// As large as the limits allow.
Step valid_step() {
  return Script(kLimits, kVocabulary)
      .write({{.slot = 0},
              {.slot = 1, .rows = 3, .drafts = 2},
              {.slot = 2, .rows = 70, .saves = {{9, 3}}}});
}

TEST(Step, ShapeSeparatesShortSequencesFromLong) {
  Step step = valid_step();
  step.sequences[0].position = 30;
  EXPECT_THAT(shape_of(step), testing::FieldsAre(2, 4, 1, 70, 5, 10, 0, 0, false));
}

TEST(CheckStep, AcceptsAStepAtTheLimitsAndItsStandIns) {
  Step step = valid_step();
  step.sequences[2].position = kLimits.context - 70;
  step.sequences[0].position = kSlotLength;
  step.tokens[0] = kLastSampled;
  step.targets[0] = kVocabulary - 1;
  EXPECT_NO_THROW(check_step(step, kLimits, kVocabulary));
}

TEST(CheckStep, NamesTheRuleThatIsBroken) {
  const std::vector<std::pair<const char*, std::function<void(Step&)>>> faults = {
      {"sequences", [](Step& step) { step = {}; }},
      {"sequences", [](Step& step) { step.sequences.emplace_back(); }},
      {"too many rows", [](Step& step) { step.tokens.push_back(0); }},
      {"too many outputs", [](Step& step) { step.targets.push_back(0); }},
      {"no such slot", [](Step& step) { step.sequences[0].slot = kLimits.slots; }},
      {"no rows", [](Step& step) { step.sequences[0].rows = 0; }},
      {"more outputs", [](Step& step) { step.sequences[0].outputs = 2; }},
      {"too many drafts", [](Step& step) { step.sequences[1].drafts = 3; }},
      {"drafts need", [](Step& step) { step.sequences[0].drafts = 1; }},
      {"drafts need", [](Step& step) { step.sequences[1].outputs = 2; }},
      {"drafts need", [](Step& step) { step.sequences[2].drafts = 1; }},
      {"committed row", [](Step& step) { step.saves[0].after = 71; }},
      {"too many saves", [](Step& step) { step.sequences[2].saves = 2; }},
      {"too many biases", [](Step& step) { step.sequences[0].biases = 1; }},
      {"biased token", [](Step& step) { step.biases.push_back({-1, 0}); }},
      {"no such mask", [](Step& step) { step.sequences[0].masks = 1; }},
      {"likeliest", [](Step& step) { step.sequences[0].top_logprobs = kMaxTopLogprobs + 1; }},
      {"to copy", [](Step& step) { step.page_copies.push_back({0, 1 << 20}); }},
      {"to copy", [](Step& step) { step.slot_copies.push_back({1, 1}); }},
      {"to save in", [](Step& step) { step.saves[0].slot = 2; }},
      {"negative", [](Step& step) { step.sequences[0].position = -2; }},
      {"context", [](Step& step) { step.sequences[2].position = kLimits.context - 69; }},
      {"context", [](Step& step) { step.sequences[2].position = INT32_MAX; }},
      {"too short", [](Step& step) { step.pages.pop_back(); }},
      {"too long", [](Step& step) { step.pages.resize(7); }},
      {"no such page", [](Step& step) { step.pages[0] = kLimits.pages; }},
      {"order", [](Step& step) { step.sequences[1].first_row = 0; }},
      {"order", [](Step& step) { step.sequences[1].first_output = 0; }},
      {"follows a long one",
       [](Step& step) { step.sequences[0].rows = step.sequences[1].first_row = 9; }},
      {"has no token", [](Step& step) { step.tokens.pop_back(); }},
      {"has no sequence", [](Step& step) { --step.sequences[2].rows; }},
      {"vocabulary", [](Step& step) { step.tokens[0] = kVocabulary; }},
      {"vocabulary", [](Step& step) { step.tokens[2] = kLastSampled; }},
      {"targets", [](Step& step) { step.targets.pop_back(); }},
      {"a target", [](Step& step) { step.targets[0] = kVocabulary; }},
  };
  for (const auto& [words, spoil] : faults) {
    Step step = valid_step();
    spoil(step);
    EXPECT_THAT([&] { check_step(step, kLimits, kVocabulary); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(words)));
  }
}

}  // namespace
}  // namespace strait
