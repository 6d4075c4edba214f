#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>

#include "base/error.h"
#include "engine/simulated_engine.h"
#include "engine/traffic.h"

namespace strait {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Limits kLimits{
    .rows = 32, .sequences = 3, .outputs = 12, .drafts = 3, .context = 192, .pages = 6, .slots = 4};

std::vector<int32_t> counting(int length, int first = 0) {
  std::vector<int32_t> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  for (int32_t& token : tokens) token %= SimulatedEngine::kVocabulary;
  return tokens;
}

std::vector<int> rows_of_sequences(const Step& step) {
  std::vector<int> rows;
  rows.reserve(step.sequences.size());
  for (const Sequence& sequence : step.sequences) rows.push_back(sequence.rows);
  return rows;
}

void expect_nothing_held(const Scheduler& scheduler, const Limits& limits) {
  EXPECT_TRUE(scheduler.idle());
  EXPECT_EQ(scheduler.cache().available_pages(), limits.pages);
  EXPECT_EQ(scheduler.cache().available_slots(), limits.slots);
}

TEST(Scheduler, AnyTrafficGivesTheTokensOfLoneRunsAndLeaksNothing) {
  Coverage coverage;
  for (uint32_t seed = 0; seed < 280 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const bool recurrent = seed % 8 < 6;
    SimulatedEngine engine(tight_limits(seed), recurrent, 1 + static_cast<int>(seed / 8 % 2));
    SimulatedEngine lone(lone_limits(), recurrent, 1);
    expect_tokens_of_lone_runs(
        play_traffic(seed, SimulatedEngine::kVocabulary, EngineView(engine), EngineView(lone)));
    expect_nothing_held(engine.scheduler(), tight_limits(seed));
    coverage.add(engine.scheduler().counts());
  }
  coverage.expect_every_path();
}

TEST(Scheduler, RepliesKeepFlowingBesideALongPrompt) {
  SimulatedEngine engine(kLimits, true, 1);
  engine.add({.prompt = counting(10)});
  engine.step();
  engine.add({.prompt = counting(70)});
  engine.add({.prompt = counting(5)});
  for (int i = 0; i < 4; ++i) engine.step();
  EXPECT_THAT(rows_of_sequences(engine.steps()[1]), ElementsAre(1, 31));
  EXPECT_THAT(rows_of_sequences(engine.steps()[2]), ElementsAre(1, 31));
  EXPECT_THAT(rows_of_sequences(engine.steps()[3]), ElementsAre(1, 8, 5));
  EXPECT_THAT(rows_of_sequences(engine.steps()[4]), ElementsAre(1, 1, 1));
}

TEST(Scheduler, PlansAheadButNotPastMaxTokens) {
  SimulatedEngine engine(kLimits, true, 2);
  const Outcome outcome = run_alone(EngineView(engine), {.prompt = counting(10), .max_tokens = 4});
  EXPECT_EQ(outcome.finish, Finish::kMaxTokens);
  ASSERT_EQ(engine.steps().size(), 4);
  for (const Step& step : std::span(engine.steps()).subspan(1)) {
    EXPECT_EQ(step.sequences[0].position, kSlotLength);
    EXPECT_THAT(step.tokens, ElementsAre(kLastSampled));
  }
}

TEST(Scheduler, CutsAReplyToTheRoomLeft) {
  SimulatedEngine engine(kLimits, true, 2);
  const Outcome outcome = run_alone(EngineView(engine), {.prompt = counting(kLimits.context - 3)});
  EXPECT_EQ(outcome.tokens.size(), 3);
  EXPECT_EQ(outcome.finish, Finish::kContextFull);
}

TEST(Scheduler, RefusesWhatCannotRun) {
  Scheduler scheduler(kLimits, SimulatedEngine::kVocabulary, true);
  const auto expect_refusal = [&](const Request& request, const char* cause) {
    EXPECT_THAT([&] { scheduler.add(request); }, ThrowsMessage<Error>(HasSubstr(cause)));
  };
  expect_refusal({}, "empty");
  expect_refusal({.prompt = counting(kLimits.context)}, "too long");
  expect_refusal({.prompt = counting(kLimits.context + 1), .score = true}, "too long");
  expect_refusal({.prompt = {1}, .score = true}, "two tokens");
  expect_refusal({.prompt = {1, SimulatedEngine::kVocabulary}}, "vocabulary");
  expect_refusal({.prompt = {kLastSampled}}, "vocabulary");
  expect_refusal({.prompt = {1}, .max_tokens = 0}, "1 or more");
  expect_nothing_held(scheduler, kLimits);
}

TEST(Scheduler, PreemptsTheYoungestWhenPagesRunOut) {
  SimulatedEngine engine(kLimits, true, 2);
  for (int i = 0; i < 3; ++i) engine.add({.prompt = counting(100, i), .max_tokens = 60});
  std::vector<RequestId> finished;
  while (!engine.scheduler().idle()) {
    for (const TokenEvent& event : engine.step()) {
      if (event.finish != Finish::kNotYet) finished.push_back(event.request);
    }
  }
  EXPECT_THAT(finished, ElementsAre(0, 1, 2));
  EXPECT_EQ(engine.scheduler().counts().preemptions, 1);
}

TEST(Scheduler, CancellingFreesTheCacheWithinAStep) {
  for (const int steps_before : {0, 1, 5}) {
    SimulatedEngine engine(kLimits, true, 2);
    const RequestId id = engine.add({.prompt = counting(100)});
    for (int i = 0; i < steps_before; ++i) engine.step();
    engine.cancel(id);
    EXPECT_TRUE(engine.step().empty());
    expect_nothing_held(engine.scheduler(), kLimits);
  }
}

TEST(Scheduler, RightDraftsSaveSteps) {
  SimulatedEngine plain(kLimits, true, 2);
  Request request{.prompt = counting(10), .max_tokens = 21};
  const Outcome expected = run_alone(EngineView(plain), request);
  std::vector<int32_t> sequence = request.prompt;
  sequence.insert(sequence.end(), expected.tokens.begin(), expected.tokens.end());
  request.drafts = drafts_from(sequence, INT32_MAX);

  SimulatedEngine drafting(kLimits, true, 2);
  EXPECT_EQ(run_alone(EngineView(drafting), request).tokens, expected.tokens);
  EXPECT_EQ(drafting.steps().size(), 1 + 20 / 4);
}

// The tokens that a second turn reuses, if it repeats `repeated` of the first turn's 90 + 10.
// Two other requests run between the turns.
int64_t reuse_of(bool recurrent, int repeated, int other_prompt = 1) {
  SimulatedEngine engine(kLimits, recurrent, 1);
  std::vector<int32_t> tokens = counting(90);
  const Outcome reply =
      run_alone(EngineView(engine),
                {.prompt = tokens, .max_tokens = 10, .conversation = true, .shared_prefix = 85});
  for (int i = 0; i < 2; ++i) engine.add({.prompt = counting(other_prompt), .max_tokens = 1});
  while (!engine.scheduler().idle()) engine.step();

  tokens.insert(tokens.end(), reply.tokens.begin(), reply.tokens.end());
  tokens.resize(repeated);
  tokens.resize(repeated + 20, 0);
  run_alone(EngineView(engine), {.prompt = tokens, .max_tokens = 1, .conversation = true});
  return engine.scheduler().counts().reused_tokens;
}

TEST(Scheduler, AHybridResumesWhereAStateExists) {
  EXPECT_EQ(reuse_of(true, 100), 99);
  EXPECT_EQ(reuse_of(true, 88), 85);
  EXPECT_EQ(reuse_of(true, 85), 85);
  EXPECT_EQ(reuse_of(true, 84), 0);
}

TEST(Scheduler, AnAttentionModelResumesAnywhere) {
  EXPECT_EQ(reuse_of(false, 100), 99);
  EXPECT_EQ(reuse_of(false, 40), 40);
}

TEST(Scheduler, TheKeptTurnGivesWayToRequests) { EXPECT_EQ(reuse_of(true, 100, 190), 0); }

}  // namespace
}  // namespace strait
