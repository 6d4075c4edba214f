#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>

#include "base/refusal.h"
#include "engine/simulated_engine.h"
#include "engine/traffic.h"

namespace strait::scheduler_test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Limits kLimits{
    .rows = 32, .sequences = 3, .outputs = 12, .drafts = 3, .context = 192, .pages = 6, .slots = 4};

constexpr Policy kHybrid{.recurrent = true};

std::vector<RequestId> order_of_finishing(SimulatedEngine& engine) {
  std::vector<RequestId> finished;
  while (!engine.scheduler().idle()) {
    for (const TokenEvent& event : engine.step()) {
      if (event.finish != Finish::kNotYet) finished.push_back(event.request);
    }
  }
  return finished;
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
  for (const uint32_t seed : traffic_seeds(280, 48)) {
    if (HasFailure()) return;
    SCOPED_TRACE(seed);
    const bool recurrent = seed % 8 < 6;
    SimulatedEngine engine(tight_limits(seed), tight_policy(seed, recurrent),
                           1 + static_cast<int>(seed / 8 % 2));
    SimulatedEngine lone(lone_limits(), {.recurrent = recurrent}, 1);
    expect_tokens_of_lone_runs(
        play_traffic(seed, SimulatedEngine::kVocabulary, EngineView(engine), EngineView(lone)));
    coverage.add(engine.scheduler().counts());
  }
  coverage.expect_every_path();
}

TEST(Scheduler, RepliesAndShortPromptsKeepFlowingBesideALongPrompt) {
  SimulatedEngine engine(kLimits, {.recurrent = true, .rows_beside_replies = 24}, 1);
  engine.add({.prompt = text(150), .max_tokens = 1});
  engine.step();
  engine.add({.prompt = text(26), .max_tokens = 10});
  for (int i = 0; i < 3; ++i) engine.step();
  engine.add({.prompt = text(5), .max_tokens = 10});
  engine.step();
  EXPECT_THAT(rows_of_sequences(engine.steps()[0]), ElementsAre(32));
  EXPECT_THAT(rows_of_sequences(engine.steps()[1]), ElementsAre(16, 16));
  EXPECT_THAT(rows_of_sequences(engine.steps()[2]), ElementsAre(10, 22));
  EXPECT_THAT(rows_of_sequences(engine.steps()[3]), ElementsAre(1, 24));
  EXPECT_THAT(rows_of_sequences(engine.steps()[4]), ElementsAre(1, 5, 19));
}

TEST(Scheduler, APromptGetsFewerRowsBesideRepliesAsItsContextGrows) {
  SimulatedEngine engine(kLimits,
                         {.recurrent = true, .rows_beside_replies = 24, .halving_context = 12}, 1);
  engine.add({.prompt = text(5), .max_tokens = 40});
  engine.step();
  engine.add({.prompt = text(150), .max_tokens = 1});
  for (int i = 0; i < 25; ++i) engine.step();
  EXPECT_THAT(rows_of_sequences(engine.steps()[1]), ElementsAre(1, 24));
  EXPECT_THAT(rows_of_sequences(engine.steps()[2]), ElementsAre(1, 6));
  EXPECT_THAT(rows_of_sequences(engine.steps()[25]), ElementsAre(1, 3));
}

TEST(Scheduler, ACrowdOfPromptsGetsTwiceTheRowsBesideReplies) {
  SimulatedEngine engine(kLimits, {.recurrent = true, .rows_beside_replies = 10, .crowd = 2}, 1);
  engine.add({.prompt = text(5), .max_tokens = 40});
  engine.step();
  for (const int length : {20, 30}) engine.add({.prompt = text(length), .max_tokens = 1});
  for (int i = 0; i < 2; ++i) engine.step();
  EXPECT_THAT(rows_of_sequences(engine.steps()[1]), ElementsAre(1, 20));
  EXPECT_THAT(rows_of_sequences(engine.steps()[2]), ElementsAre(1, 10));
}

TEST(Scheduler, RepliesThatWaitForOnePromptAreNoCrowd) {
  constexpr int kCrowd = 8;
  // Of the first steps after more than a crowd of requests have come.
  const auto prompt_rows = [](bool alike) {
    SimulatedEngine engine(
        {.rows = 64, .sequences = 12, .outputs = 12, .context = 192, .pages = 32, .slots = 16},
        {.recurrent = true, .prefix_caching = true, .rows_beside_replies = 10, .crowd = kCrowd}, 1);
    engine.add({.prompt = text(5), .max_tokens = 40});
    engine.step();
    for (int i = 0; i <= kCrowd; ++i)
      engine.add({.prompt = text(100, alike ? 1 : 1 + i), .max_tokens = 1});
    std::vector<int> rows;
    for (int i = 0; i < 3; ++i) {
      engine.step();
      rows.push_back(engine.scheduler().last_completed().prefill_rows);
    }
    return rows;
  };
  EXPECT_THAT(prompt_rows(/*alike=*/true), ElementsAre(10, 10, 10));
  EXPECT_THAT(prompt_rows(/*alike=*/false), ElementsAre(20, 20, 20));
}

TEST(Scheduler, PromptsOfLikeLengthGoOneAfterAnother) {
  SimulatedEngine engine(kLimits, kHybrid, 1);
  for (const int length : {60, 50}) engine.add({.prompt = text(length), .max_tokens = 1});
  EXPECT_THAT(order_of_finishing(engine), ElementsAre(0, 1));
  EXPECT_THAT(rows_of_sequences(engine.steps()[0]), ElementsAre(32));
}

TEST(Scheduler, PlansAheadButNotPastMaxTokens) {
  SimulatedEngine engine(kLimits, kHybrid, 2);
  const Outcome outcome = engine.run({.prompt = text(10), .max_tokens = 4});
  EXPECT_EQ(outcome.finish, Finish::kMaxTokens);
  ASSERT_EQ(engine.steps().size(), 4);
  for (const Step& step : std::span(engine.steps()).subspan(1)) {
    EXPECT_EQ(step.sequences[0].position, kSlotLength);
    EXPECT_THAT(step.tokens, ElementsAre(kLastSampled));
  }
}

TEST(Scheduler, CutsAReplyToTheRoomLeft) {
  SimulatedEngine engine(kLimits, kHybrid, 2);
  const Outcome outcome = engine.run({.prompt = text(kLimits.context - 3)});
  EXPECT_EQ(outcome.tokens.size(), 3);
  EXPECT_EQ(outcome.finish, Finish::kContextFull);
}

TEST(Scheduler, RefusesWhatCannotRun) {
  Scheduler scheduler(kLimits, SimulatedEngine::kVocabulary, kHybrid);
  const auto expect_refusal = [&](const Request& request, const char* cause) {
    EXPECT_THAT([&] { scheduler.add(request); }, ThrowsMessage<Refusal>(HasSubstr(cause)));
  };
  expect_refusal({}, "empty");
  expect_refusal({.prompt = text(kLimits.context)}, "prompt is too long: 192 tokens > 191");
  expect_refusal({.prompt = text(kLimits.context + 1), .max_tokens = 0, .score = true}, "too long");
  expect_refusal({.prompt = {1}, .max_tokens = 0, .score = true}, "two tokens");
  expect_refusal({.prompt = {1, SimulatedEngine::kVocabulary}}, "vocabulary");
  expect_refusal({.prompt = {kLastSampled}}, "vocabulary");
  expect_refusal({.prompt = {1}, .max_tokens = 0}, "1 or more");
  expect_refusal({.prompt = {1}, .max_tokens = 3, .min_tokens = 4}, "min_tokens");
  expect_refusal({.prompt = {1}, .biases = {{-1, 1}}}, "vocabulary");
  expect_refusal({.prompt = {1}, .biases = {{1, NAN}}}, "finite");
  expect_refusal({.prompt = {1}, .biases = {{1, 1}, {2, 1}, {1, 2}}}, "two biases");
  expect_refusal({.prompt = {1}, .sampling = {.token_limit = 1}, .biases = {{0, -INFINITY}}},
                 "every token");
  expect_refusal({.prompt = {1}, .top_logprobs = kMaxTopLogprobs + 1}, "likeliest");
  expect_refusal({.prompt = {1}, .cache_salt = std::string(2000, 'a')}, "salt");
  expect_nothing_held(scheduler, kLimits);
}

TEST(Scheduler, PreemptsTheYoungestWhenPagesRunOut) {
  SimulatedEngine engine(kLimits, kHybrid, 2);
  for (int i = 0; i < 3; ++i) engine.add({.prompt = text(60, i), .max_tokens = 100});
  EXPECT_THAT(order_of_finishing(engine), ElementsAre(0, 1, 2));
  EXPECT_EQ(engine.scheduler().counts().preemptions, 1);
}

TEST(Scheduler, CancellingFreesTheCacheWithinAStep) {
  for (const int steps_before : {0, 1, 5}) {
    SimulatedEngine engine(kLimits, kHybrid, 2);
    const RequestId id = engine.add({.prompt = text(100)});
    for (int i = 0; i < steps_before; ++i) engine.step();
    engine.cancel(id);
    EXPECT_EQ(engine.scheduler().cache_usage(), 0);
    EXPECT_TRUE(engine.step().empty());
    expect_nothing_held(engine.scheduler(), kLimits);
  }
}

TEST(Scheduler, RightDraftsSaveSteps) {
  SimulatedEngine plain(kLimits, kHybrid, 2);
  Request request{.prompt = text(10), .max_tokens = 22};
  const Outcome expected = plain.run(request);
  std::vector<int32_t> sequence = request.prompt;
  sequence.insert(sequence.end(), expected.tokens.begin(), expected.tokens.end());
  request.drafts = drafts_from(sequence, INT32_MAX);

  SimulatedEngine drafting(kLimits, kHybrid, 2);
  EXPECT_EQ(drafting.run(request).tokens, expected.tokens);
  EXPECT_EQ(drafting.steps().size(), 2 + 20 / 4);
}

// Nine replies, on a GPU that runs them as twelve, and so makes more tokens with eight.
class OneReplyTooMany : public testing::Test {
 protected:
  static constexpr int kReplies = 9;
  static constexpr int kTokens = 160;

  // How many steps held each count of sequences. The tokens must be those of lone runs.
  static std::map<size_t, int> run(int draft_passes, double right_share, int last_priority = 0) {
    constexpr Limits kRoomy{.rows = 64,
                            .sequences = kReplies,
                            .outputs = 64,
                            .drafts = 3,
                            .context = 192,
                            .pages = 40,
                            .slots = kReplies};
    SimulatedEngine engine(
        kRoomy,
        {.recurrent = true,
         .draft_passes = draft_passes,
         .costs = {.model = {.fixed = 1, .products = 0.1, .device = Device::kCuda}}},
        2);
    engine.set_right_share(right_share);
    const auto request = [&](int i) {
      return Request{.prompt = text(3, i),
                     .max_tokens = kTokens,
                     .priority = i == kReplies - 1 ? last_priority : 0};
    };
    for (int i = 0; i < kReplies; ++i) engine.add(request(i));
    for (const auto& [id, outcome] : run_until_idle(EngineView(engine))) {
      EXPECT_EQ(outcome.tokens,
                SimulatedEngine(kRoomy, kHybrid, 1).run(request(static_cast<int>(id))).tokens);
    }
    std::map<size_t, int> steps;
    for (const Step& step : engine.steps()) ++steps[step.sequences.size()];
    return steps;
  }
};

TEST_F(OneReplyTooMany, TheyRestInTurnsAndEndTogether) {
  std::map<size_t, int> steps = run(/*draft_passes=*/0, 0);
  EXPECT_EQ(steps[9], 1);  // the prompts
  EXPECT_GE(steps[8], (kTokens - 1) * 9 / 8 - 1);
}

TEST_F(OneReplyTooMany, NoneRestsForALessUrgentOne) {
  EXPECT_EQ(run(/*draft_passes=*/0, 0, /*last_priority=*/1)[9], kTokens);
}

TEST_F(OneReplyTooMany, TheyRestUnlessDraftsPay) {
  EXPECT_GT(run(/*draft_passes=*/3, /*right_share=*/0)[8], kTokens * 9 / 10);
  EXPECT_LT(run(/*draft_passes=*/3, /*right_share=*/1)[8], kTokens / 2);
}

TEST(StepCosts, RepliesRestDownToTheQuickestSizeOfStep) {
  const StepCosts narrow{.model = {.fixed = 1, .products = 0.1, .device = Device::kCuda}};
  EXPECT_EQ(narrow.quickest_batch(65, 0), 64);
  EXPECT_EQ(narrow.quickest_batch(97, 0), 96);
  EXPECT_EQ(narrow.quickest_batch(126, 0), 126);
  EXPECT_EQ(narrow.quickest_batch(192, 0), 192);

  StepCosts wide = narrow;
  wide.model.large_products = wide.model.products;
  EXPECT_EQ(wide.quickest_batch(192, 0), 128);
  EXPECT_EQ(wide.quickest_batch(200, 0), 128);
  EXPECT_EQ(wide.quickest_batch(250, 0), 250);
}

TEST(Scheduler, ScoresAPromptAndThenReplies) {
  SimulatedEngine engine(kLimits, kHybrid, 2);
  const std::vector<int32_t> prompt = text(40);
  const Outcome reply = engine.run({.prompt = prompt, .max_tokens = 5});
  const Outcome both = engine.run({.prompt = prompt, .max_tokens = 5, .score = true});
  EXPECT_EQ(both.of_prompt, 39);
  EXPECT_EQ(both.tokens, joined({prompt.begin() + 1, prompt.end()}, reply.tokens));

  const Outcome scores =
      engine.run({.prompt = text(kLimits.context), .max_tokens = 0, .score = true});
  EXPECT_EQ(scores.tokens.size(), kLimits.context - 1);
  EXPECT_EQ(scores.finish, Finish::kMaxTokens);
}

TEST(Scheduler, StartsTheMostUrgentFirst) {
  Limits limits = kLimits;
  limits.sequences = 1;
  SimulatedEngine engine(limits, kHybrid, 2);
  for (const int priority : {0, 5, -1, 0}) {
    engine.add({.prompt = text(10), .max_tokens = 2, .priority = priority});
  }
  EXPECT_THAT(order_of_finishing(engine), ElementsAre(2, 0, 3, 1));
}

TEST(Scheduler, AnUrgentArrivalPreemptsAndTheVictimComesBackFromTheCache) {
  Limits limits = kLimits;
  limits.sequences = 2;
  SimulatedEngine engine(limits, {.recurrent = true, .prefix_caching = true}, 2);
  engine.add({.prompt = text(20, 0), .max_tokens = 30, .priority = 2});
  engine.add({.prompt = text(20, 1), .max_tokens = 30, .priority = 1});
  for (int i = 0; i < 10; ++i) engine.step();
  engine.add({.prompt = text(20, 2), .max_tokens = 10});
  EXPECT_THAT(order_of_finishing(engine), ElementsAre(2, 1, 0));
  EXPECT_EQ(engine.scheduler().counts().preemptions, 1);
  EXPECT_EQ(engine.scheduler().counts().prefill_rows, 60);
}

TEST(Scheduler, CancelsAmongThousandsThatWait) {
  SimulatedEngine engine(kLimits, kHybrid, 2);
  for (int i = 0; i < 5000; ++i) engine.add({.prompt = {1, 2}, .max_tokens = 3});
  engine.step();
  EXPECT_EQ(engine.scheduler().running(), 3);
  EXPECT_EQ(engine.scheduler().waiting(), 4997);
  for (int id = 0; id < 5000; ++id) {
    if (id != 2500) engine.cancel(id);
  }
  EXPECT_THAT(order_of_finishing(engine), ElementsAre(2500));
}

}  // namespace
}  // namespace strait::scheduler_test
