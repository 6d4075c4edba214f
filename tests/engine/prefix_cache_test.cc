#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "engine/simulated_engine.h"

namespace strait::prefix_cache_test {
namespace {

using testing::ElementsAre;
using Tokens = std::vector<int32_t>;

constexpr Limits kLimits{.rows = 256,
                         .sequences = 4,
                         .outputs = 8,
                         .drafts = 3,
                         .context = 8192,
                         .pages = 256,
                         .slots = 24};
constexpr Policy kHybrid{.recurrent = true, .prefix_caching = true};
constexpr Policy kAttention{.prefix_caching = true};

Policy with_states(int count) {
  Policy policy = kHybrid;
  policy.saved_states = count;
  return policy;
}

// The first `length` tokens, and then others.
Tokens parting_at(Tokens tokens, int length, int added = 20) {
  const int32_t other = (length < std::ssize(tokens) ? tokens[length] : 0) + 1;
  tokens.resize(length);
  return joined(tokens, text(added, other));
}

int cached_tokens(SimulatedEngine& engine, const Tokens& prompt) {
  return engine.run({.prompt = prompt, .max_tokens = 1}).cached_tokens;
}

// Returns the prompt with the reply.
Tokens take_turn(SimulatedEngine& engine, const Tokens& prompt, const std::vector<int>& forks,
                 int reply = 30) {
  return joined(prompt,
                engine.run({.prompt = prompt, .max_tokens = reply, .fork_points = forks}).tokens);
}

int64_t saves_made(const SimulatedEngine& engine) {
  int64_t saves = 0;
  for (const Step& step : engine.steps()) saves += std::ssize(step.saves);
  return saves;
}

// What a second turn reuses if it repeats so many of the first turn's 90 + 30 tokens.
int reuse_of(const Policy& policy, int repeated) {
  SimulatedEngine engine(kLimits, policy, 2);
  return cached_tokens(engine, parting_at(take_turn(engine, text(90), {50, 85, 87}), repeated));
}

TEST(PrefixCache, AHybridResumesAtTheDeepestStateBeforeTheFirstDifference) {
  EXPECT_EQ(reuse_of(kHybrid, 120), 119);
  EXPECT_EQ(reuse_of(kHybrid, 118), 87);
  EXPECT_EQ(reuse_of(kHybrid, 86), 85);
  EXPECT_EQ(reuse_of(kHybrid, 85), 85);
  EXPECT_EQ(reuse_of(kHybrid, 84), 50);
  EXPECT_EQ(reuse_of(kHybrid, 49), 0);
}

TEST(PrefixCache, AnAttentionModelResumesAnywhere) {
  EXPECT_EQ(reuse_of(kAttention, 120), 119);
  for (const int length : {1, 63, 64, 65, 100}) EXPECT_EQ(reuse_of(kAttention, length), length);
}

TEST(PrefixCache, ForksCostNoExtraStep) {
  SimulatedEngine engine(kLimits, kHybrid, 2);
  const Tokens prompt = text(250);
  take_turn(engine, prompt, {40, 60, 80, 100, 120, 140, 160, 180, 200, 220, 240}, 1);
  EXPECT_EQ(engine.steps().size(), 1);
  EXPECT_EQ(saves_made(engine), kMaxSaves);
  EXPECT_EQ(cached_tokens(engine, parting_at(prompt, 245)), 240);
  EXPECT_EQ(cached_tokens(engine, parting_at(prompt, 45)), 40);
}

TEST(PrefixCache, TheNextTurnMayComeWhileTheEndTokenStillRuns) {
  SimulatedEngine engine(kLimits, kHybrid, 2);
  const Tokens prompt = text(50);
  engine.add({.prompt = prompt, .end_tokens = {7}, .min_tokens = 20, .biases = {{7, 10}}});
  Outcomes outcomes;
  while (outcomes[0].finish == Finish::kNotYet) note_step(EngineView(engine), outcomes);
  ASSERT_EQ(engine.scheduler().steps_in_flight(), 1);
  EXPECT_EQ(cached_tokens(engine, parting_at(joined(prompt, outcomes[0].tokens), 71)), 71);
}

TEST(PrefixCache, LearnsWherePromptsPartWithoutAHint) {
  SimulatedEngine engine(kLimits, kHybrid, 2);
  std::vector<int> cached(4);
  for (int i = 0; i < 4; ++i) cached[i] = cached_tokens(engine, joined(text(300), text(20, i)));
  EXPECT_THAT(cached, ElementsAre(0, 0, 300, 300));
}

TEST(PrefixCache, AnIdenticalPromptRunsOnlyItsLastToken) {
  SimulatedEngine engine(kLimits, kHybrid, 2);
  std::vector<int> cached;
  for (const int length : {300, 60}) {
    for (int i = 0; i < 3; ++i) cached.push_back(cached_tokens(engine, text(length, length)));
  }
  EXPECT_THAT(cached, ElementsAre(0, 299, 299, 0, 0, 59));
}

TEST(PrefixCache, ALongPromptHasStatesOnAGrid) {
  SimulatedEngine engine(kLimits, kHybrid, 2);
  cached_tokens(engine, text(6000));
  EXPECT_EQ(cached_tokens(engine, parting_at(text(6000), 5000)), 4096);
}

TEST(PrefixCache, SaltsAndScoringGetNothing) {
  for (const Policy& policy : {kHybrid, kAttention}) {
    SimulatedEngine engine(kLimits, policy, 2);
    Request request{.prompt = text(300), .max_tokens = 1};
    std::vector<int> cached;
    for (const char* salt : {"a", "", "ab", "a"}) {
      request.cache_salt = salt;
      cached.push_back(engine.run(request).cached_tokens);
    }
    request.score = true;
    cached.push_back(engine.run(request).cached_tokens);
    EXPECT_THAT(cached, ElementsAre(0, 0, 0, 299, 0));
  }
}

TEST(PrefixCache, ARetryReusesACancelledPrefill) {
  for (const Policy& policy : {kHybrid, kAttention}) {
    SimulatedEngine engine(kLimits, policy, 2);
    const RequestId id = engine.add({.prompt = text(1500)});
    for (int i = 0; i < 2; ++i) engine.step();
    engine.cancel(id);
    EXPECT_EQ(cached_tokens(engine, text(1500)), 3 * kLimits.rows);
  }
}

TEST(PrefixCache, RequestsThatComeTogetherComputeTheirCommonStartOnce) {
  for (const Policy& policy : {kHybrid, kAttention}) {
    SimulatedEngine engine(kLimits, policy, 2);
    for (int i = 0; i < 6; ++i) engine.add({.prompt = text(1000), .max_tokens = 5});
    for (int i = 0; i < 3; ++i) {
      engine.add({.prompt = parting_at(text(1000), 700 + i, 10), .max_tokens = 5});
    }
    const RequestId unrelated = engine.add({.prompt = text(10, 1), .max_tokens = 1});
    Outcomes outcomes;
    note_step(EngineView(engine), outcomes);
    EXPECT_EQ(outcomes[unrelated].finish, Finish::kMaxTokens);
    while (!engine.scheduler().idle()) engine.step();
    EXPECT_EQ(engine.scheduler().counts().prefill_rows, 1000 + 5 + 3 * 10 + 10);
  }
}

TEST(PrefixCache, AFollowerGoesOnWhenItsLeaderIsCancelled) {
  SimulatedEngine engine(kLimits, kHybrid, 1);
  for (int i = 0; i < 3; ++i) engine.add({.prompt = text(1000), .max_tokens = 5});
  engine.step();
  engine.cancel(0);
  EXPECT_EQ(run_until_idle(EngineView(engine)).size(), 2);
  EXPECT_EQ(engine.scheduler().counts().prefill_rows, 1000 + 1);
}

TEST(PrefixCache, ALongChatOutlastsShortRequestsEvenWithFewStates) {
  for (const int states : {1, 2, 4}) {
    SCOPED_TRACE(states);
    SimulatedEngine engine(kLimits, with_states(states), 2);
    Tokens chat = text(2000);
    int kind = 0;
    for (int turn = 0; turn < 8; ++turn) {
      const int header = static_cast<int>(chat.size()) - 4;
      const int64_t before = engine.scheduler().counts().cached_tokens;
      chat = parting_at(take_turn(engine, chat, {header, header + 2, header + 4}), header, 104);
      EXPECT_EQ(engine.scheduler().counts().cached_tokens - before, turn == 0 ? 0 : header - 100);
      for (int side = 0; side < 10; ++side) take_turn(engine, text(60, ++kind), {56, 60}, 20);
    }
  }
}

TEST(PrefixCache, AnAbandonedChatGivesWayInTheEnd) {
  SimulatedEngine engine(kLimits, with_states(1), 2);
  take_turn(engine, text(2000), {1996});
  for (int i = 0; i < 20; ++i) take_turn(engine, text(200, 1), {196});
  EXPECT_EQ(cached_tokens(engine, parting_at(text(200, 1), 198)), 196);
}

TEST(PrefixCache, ANewChatGetsInAmongLongerAbandonedOnes) {
  SimulatedEngine engine(kLimits, with_states(4), 2);
  for (int i = 1; i <= 4; ++i) take_turn(engine, text(2000, i), {1996}, 1);
  const Tokens chat = take_turn(engine, text(200), {100, 196});
  EXPECT_EQ(cached_tokens(engine, parting_at(chat, 229)), 229);
  EXPECT_EQ(cached_tokens(engine, parting_at(chat, 198)), 196);
}

TEST(PrefixCache, SpareStatesGoFirstAndEvictNothingBetter) {
  SimulatedEngine engine(kLimits, with_states(3), 2);
  take_turn(engine, text(100, 1), {96, 98, 100}, 1);
  take_turn(engine, text(50, 2), {50}, 1);
  take_turn(engine, text(1000, 3), {996, 998, 1000}, 1);
  EXPECT_EQ(cached_tokens(engine, parting_at(text(100, 1), 100, 2)), 96);
  EXPECT_EQ(cached_tokens(engine, parting_at(text(50, 2), 50, 2)), 50);
  EXPECT_EQ(cached_tokens(engine, parting_at(text(1000, 3), 1000, 2)), 996);
}

TEST(PrefixCache, ASpareMakesNoSpareOfTheNextFork) {
  SimulatedEngine engine(kLimits, with_states(2), 2);
  take_turn(engine, text(50, 2), {50}, 1);
  take_turn(engine, text(130), {100, 110, 120}, 1);
  EXPECT_EQ(cached_tokens(engine, parting_at(text(130), 125)), 120);
}

TEST(PrefixCache, UnrelatedShortPromptsCostNoSavesAndKeepNoIdlePages) {
  SimulatedEngine engine(kLimits, with_states(5), 2);
  for (int i = 0; i < 300; ++i) engine.add({.prompt = text(100, i), .max_tokens = 4});
  run_until_idle(EngineView(engine));
  EXPECT_EQ(saves_made(engine), 0);
  EXPECT_EQ(engine.scheduler().cache().pages().in_use(), 5 * pages_for(104));
}

TEST(PrefixCache, TheShortestForksAreSavedOnlyInFreeRoom) {
  SimulatedEngine engine(kLimits, with_states(4), 2);
  take_turn(engine, text(24), {20});
  EXPECT_EQ(cached_tokens(engine, parting_at(text(24), 22)), 20);
  for (int i = 1; i < 50; ++i) take_turn(engine, text(24, i), {20});
  EXPECT_EQ(saves_made(engine), 2);
}

TEST(PrefixCache, TouchesOnlyItsBudgetOfPagesAndDropsTheOldest) {
  Policy policy = kAttention;
  policy.extra_pages = 10;
  SimulatedEngine engine(kLimits, policy, 2);
  for (int i = 0; i < 50; ++i) cached_tokens(engine, text(128, i));
  EXPECT_EQ(engine.scheduler().cache().pages().touched(), 2 + 10);
  EXPECT_EQ(cached_tokens(engine, text(128, 46)), 127);
  EXPECT_EQ(cached_tokens(engine, text(128, 40)), 0);
}

TEST(PrefixCache, GivesWayToARequestThatNeedsEveryPage) {
  const Limits limits{.rows = 256, .context = 256, .pages = 4, .slots = 4};
  for (const Policy& policy : {kHybrid, kAttention}) {
    SimulatedEngine engine(limits, policy, 2);
    take_turn(engine, text(100), {64, 100});
    EXPECT_EQ(cached_tokens(engine, text(250)), 64);
    EXPECT_EQ(cached_tokens(engine, text(250, 1)), 0);
    EXPECT_EQ(engine.scheduler().counts().preemptions, 0);
  }
}

}  // namespace
}  // namespace strait::prefix_cache_test
