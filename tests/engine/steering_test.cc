#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "engine/simulated_engine.h"

namespace strait::steering_test {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr Limits kLimits{
    .rows = 32, .sequences = 2, .outputs = 8, .drafts = 3, .context = 128, .pages = 4, .slots = 2};

class Steered : public testing::Test {
 protected:
  SimulatedEngine engine_{kLimits, {.recurrent = true}, 2};
};

TEST_F(Steered, MinTokensBansTheEndWhateverItsBias) {
  const Outcome outcome = engine_.run({.prompt = text(4),
                                       .end_tokens = {7, 7, 1000},
                                       .drafts = drafts_from(std::vector<int32_t>(128, 5), 1000),
                                       .min_tokens = 3,
                                       .biases = {{7, 20}, {5, 10}}});
  EXPECT_THAT(outcome.tokens, ElementsAre(5, 5, 5, 7));
  EXPECT_EQ(outcome.finish, Finish::kEndToken);
}

TEST_F(Steered, AFilterThatAllowsOnlyTheEndOverridesMinTokens) {
  // Of tokens 0 to 2, the filter allows 0 first.
  const Outcome outcome = engine_.run({.prompt = text(4),
                                       .sampling = {.token_limit = 3},
                                       .end_tokens = {0},
                                       .min_tokens = 5,
                                       .filter = make_test_filter(0)});
  EXPECT_THAT(outcome.tokens, ElementsAre(0));
}

TEST_F(Steered, StepsRunAheadOnlyWhileTheFilterIsFreeAndLeaveNobodyOut) {
  engine_.add({.prompt = text(4), .max_tokens = 12, .filter = make_test_filter(5)});
  engine_.add({.prompt = text(4), .max_tokens = 12});
  run_until_idle(EngineView(engine_));
  ASSERT_EQ(engine_.steps().size(), 12);
  for (size_t token = 1; token < 12; ++token) {
    const Step& step = engine_.steps()[token];
    EXPECT_EQ(step.masks.empty(), token < 5);
    EXPECT_EQ(std::ranges::count(step.tokens, kLastSampled), token < 5 ? 2 : 0);
  }
}

TEST_F(Steered, AFilterThatThrowsFailsOnlyItsRequest) {
  engine_.add({.prompt = text(4), .max_tokens = 9, .filter = make_test_filter(0, 3)});
  engine_.add({.prompt = text(4), .max_tokens = 9, .biases = {{5, 10}}});
  const Outcomes outcomes = run_until_idle(EngineView(engine_));
  EXPECT_EQ(outcomes.at(0).finish, Finish::kFilterFailed);
  EXPECT_EQ(outcomes.at(0).tokens.size(), 3);
  EXPECT_EQ(outcomes.at(1).finish, Finish::kMaxTokens);
  EXPECT_THAT(outcomes.at(1).tokens, Each(5));
}

}  // namespace
}  // namespace strait::steering_test
