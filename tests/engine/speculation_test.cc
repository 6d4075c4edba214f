#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "checkpoint/quantised/on_load.h"
#include "engine/engine.h"
#include "engine/prompt_lookup.h"
#include "engine/simulated_engine.h"
#include "engine/small_models.h"
#include "model/model.h"

namespace strait {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Tokens = std::vector<int32_t>;

constexpr Limits kLimits{.rows = 512,
                         .sequences = 4,
                         .outputs = 32,
                         .drafts = kMaxDrafts,
                         .context = 1024,
                         .pages = 64,
                         .slots = 12};
constexpr Policy kWithHead{.recurrent = true, .prefix_caching = true, .draft_passes = 3};
constexpr int kNeverLies = INT32_MAX;

Tokens look_up(const Tokens& tokens, int least_match) {
  PromptLookup lookup(least_match);
  lookup.start(static_cast<int>(tokens.size()));
  Tokens drafts(kMaxDrafts);
  drafts.resize(lookup.propose(tokens, drafts));
  return drafts;
}

TEST(PromptLookup, GuessesAsFarAsTheMatchIsLong) {
  EXPECT_THAT(look_up({1, 2, 3, 4, 5, 6, 7, 9, 2, 3, 4}, 3), ElementsAre(5, 6, 7));
  EXPECT_THAT(look_up({1, 2, 3, 4, 5, 6, 7, 9, 2, 3, 4}, 4), IsEmpty());
  EXPECT_THAT(look_up({8, 1, 2, 1, 2, 1, 2, 1}, 2), ElementsAre(2, 1, 2, 1, 2));
  EXPECT_THAT(look_up({0}, 1), IsEmpty());
}

TEST(PromptLookup, PrefersALongMatchToALaterShortOne) {
  const Tokens passage = text(20);
  const Tokens tokens = joined(joined(passage, {passage[8], passage[9], 99}),
                               {passage.begin(), passage.begin() + 10});
  EXPECT_EQ(look_up(tokens, 2), Tokens(passage.begin() + 10, passage.begin() + 17));
}

TEST(PromptLookup, KeepsNothingOfTheSequenceBefore) {
  PromptLookup lookup(2);
  Tokens drafts(kMaxDrafts);
  lookup.start(20);
  EXPECT_GT(lookup.propose(joined(text(10), text(10)), drafts), 0);
  lookup.start(5);
  EXPECT_EQ(lookup.propose(text(5), drafts), 0);
}

TEST(Speculation, RoundsAreQueuedBeforeTheLastOneIsSeen) {
  SimulatedEngine engine(kLimits, kWithHead, 2);
  engine.set_right_share(1);
  engine.run({.prompt = text(10), .max_tokens = 42});
  ASSERT_EQ(engine.steps().size(), 2 + 40 / 4);
  for (const Step& step : std::span(engine.steps()).subspan(2)) {
    EXPECT_THAT(step.tokens,
                ElementsAre(kLastSampled, proposed_draft(0), proposed_draft(1), proposed_draft(2)));
  }
  EXPECT_THAT(engine.scheduler().counts().accepted_at, ElementsAre(10, 10, 10, 0, 0, 0, 0));
}

TEST(Speculation, TheNextTurnGoesOnFromTheEndOfAReplyWhereverInARoundItFalls) {
  const Request endless{.prompt = text(50), .max_tokens = 12};
  const Tokens reply = SimulatedEngine(kLimits, {.recurrent = true}, 1).run(endless).tokens;
  for (const int32_t end : reply) {
    SimulatedEngine engine(kLimits, kWithHead, 2);
    engine.set_right_share(1);
    const Tokens turn =
        joined(endless.prompt, engine.run({.prompt = endless.prompt, .end_tokens = {end}}).tokens);
    EXPECT_EQ(engine.run({.prompt = joined(turn, text(9)), .max_tokens = 1}).cached_tokens,
              turn.size());
    EXPECT_EQ(engine.steps().back().tokens, text(9));
  }
}

TEST(Speculation, DraftsGoThroughAFilterWithAMaskEach) {
  Request request{.prompt = text(10), .max_tokens = 42, .filter = make_test_filter(6)};
  const Tokens expected = SimulatedEngine(kLimits, {.recurrent = true}, 1).run(request).tokens;
  request.filter = make_test_filter(6);
  request.drafts = drafts_from(joined(request.prompt, expected), kNeverLies);
  SimulatedEngine engine(kLimits, {.recurrent = true}, 2);
  EXPECT_EQ(engine.run(request).tokens, expected);
  EXPECT_EQ(engine.steps().size(), 2 + 40 / 8);
}

TEST(Speculation, TextThatRepeatsIsLookedUpInPlaceOfTheHead) {
  Policy policy = kWithHead;
  policy.lookup_match = 12;
  SimulatedEngine engine(kLimits, policy, 2);
  engine.run({.prompt = text(10), .max_tokens = 100, .biases = {{5, 10}}});
  const Step& late = engine.steps().end()[-2];
  EXPECT_EQ(late.tokens, Tokens(kMaxShortRows, 5));
  EXPECT_EQ(late.draft_passes, 0);
}

TEST(Speculation, RareTokensAreDraftedWhileTheTextHasThem) {
  Policy policy = kWithHead;
  policy.rare_tokens = {50, 90};
  SimulatedEngine engine(kLimits, policy, 1);
  engine.run({.prompt = Tokens(10, 70), .max_tokens = 100, .biases = {{5, 10}}});
  EXPECT_TRUE(engine.steps()[1].drafts_rare_tokens);
  EXPECT_FALSE(engine.steps().back().drafts_rare_tokens);
}

TEST(Speculation, DraftsKeepNoPromptWaiting) {
  const auto steps_to_end = [](const Limits& limits, const Request& newcomer, int draft_passes) {
    SimulatedEngine engine(limits, {.recurrent = true, .draft_passes = draft_passes}, 2);
    engine.set_right_share(1);
    for (int i = 0; i < 3; ++i) engine.add({.prompt = text(2, i), .max_tokens = 900});
    for (int i = 0; i < 10; ++i) engine.step();
    EXPECT_EQ(engine.steps().back().targets.size(), draft_passes > 0 ? limits.outputs : 3);
    engine.add(Request(newcomer));
    int steps = 0;
    do {
      engine.step();
      ++steps;
    } while (engine.scheduler().running() > 3);
    return steps;
  };
  // Drafts could take all the outputs, and in the narrower steps all the rows too.
  for (const int rows : {8, 64}) {
    Limits limits = kLimits;
    limits.rows = rows;
    limits.outputs = 8;
    for (const bool score : {false, true}) {
      const Request newcomer{.prompt = text(40, 7), .max_tokens = 1, .score = score};
      EXPECT_EQ(steps_to_end(limits, newcomer, 3), steps_to_end(limits, newcomer, 0))
          << rows << " rows" << (score ? ", scored" : "");
    }
  }
}

enum class Drafter : uint8_t {
  kHead,
  kLookup,      // of single tokens, which in random text match often and say nothing
  kLongLookup,  // always has as many drafts as a step takes
};

struct Load {
  Drafter drafter = Drafter::kHead;
  int replies = 1;
  int tokens = 128;
  double right_share = 0;  // 0 or 1 for a long lookup
  int runs = 1;
};

ModelConfig in_q4_k(ModelConfig config) {
  config.recipe = named_recipe("q4_k");
  return config;
}

// By the costs that the scheduler goes by.
double seconds_of(const std::vector<Step>& steps, const StepCosts& costs) {
  double seconds = 0;
  for (const Step& step : steps) {
    const StepShape shape = shape_of(step);
    seconds += costs.model.seconds(shape.sequences(), shape.outputs, 0) +
               shape.draft_passes * costs.draft.seconds(shape.drafting, shape.drafting, 0);
    // A step that was queued ahead has a stand-in for its position.
    if (step.sequences[0].position > 0) seconds += costs.waiting(shape.sequences());
  }
  return seconds;
}

// Tokens a second over those of plain decoding, until the last reply ends.
double speed_up(const ModelConfig& config, Device device, const Load& load) {
  EngineOptions options{
      .max_model_len = 512, .max_num_seqs = load.replies, .speculation = kDefaultSpeculation};
  if (load.drafter == Drafter::kLookup) options.speculation.lookup_match = 1;
  const int passes = load.drafter == Drafter::kHead ? options.speculation.head_drafts : 0;
  const Plan plan = record_model(config, nullptr, DType::kBF16, kMaxDrafts, {}, passes);
  const Schedule schedule = fit_schedule(plan, config.context, device, options);
  const Policy policy = choose_policy(schedule, options);
  SimulatedEngine engine(schedule.options.limits, policy, 2);
  engine.set_right_share(load.right_share);
  for (int run = 0; run < load.runs; ++run) {
    for (int i = 0; i < load.replies; ++i) {
      Request request{.prompt = text(2, i),
                      .sampling = {.seed = random_bits(run, i)},
                      .max_tokens = load.tokens};
      if (load.drafter == Drafter::kLongLookup) {
        const Tokens reply = SimulatedEngine(kLimits, {}, 1).run(request).tokens;
        request.drafts =
            drafts_from(joined(request.prompt, reply), load.right_share > 0 ? kNeverLies : 1);
      }
      engine.add(std::move(request));
    }
    run_until_idle(EngineView(engine));
  }
  // With Q4_K, a lone draft costs more than the token that it may bring.
  const bool never_pays = load.drafter == Drafter::kLookup && config.recipe;
  EXPECT_TRUE(load.tokens < 400 || never_pays || engine.scheduler().counts().drafts > 0);

  const Schedule plain =
      fit_schedule(record_model(config, nullptr, DType::kBF16, 0), config.context, device,
                   {.max_model_len = 512, .max_num_seqs = load.replies});
  return load.runs * load.tokens *
         estimate_costs(plain).model.seconds(load.replies, load.replies, 0) /
         seconds_of(engine.steps(), policy.costs);
}

void expect_speed_ups(const Load& load, double least, double least_in_q4_k = 0) {
  for (const Device device : {Device::kCuda, Device::kCpu}) {
    for (const ModelConfig& config : {models::qwen3_6_35b_a3b(), in_q4_k(models::qwen3_6_35b_a3b()),
                                      models::qwen3_6_27b(), models::qwen3_5_0_8b()}) {
      EXPECT_GT(speed_up(config, device, load),
                config.recipe && least_in_q4_k > 0 ? least_in_q4_k : least)
          << load.replies << " x " << load.tokens << " tokens of a model " << config.hidden_size
          << " wide" << (config.recipe ? " in Q4_K" : "") << " on "
          << (device == Device::kCpu ? "the CPU" : "CUDA");
    }
  }
}

void expect_a_loss_under_three_percent(Drafter drafter) {
  for (const int tokens : {4, 8, 16, 24, 32, 40, 64, 128}) {
    for (const int replies : {1, 4}) expect_speed_ups({drafter, replies, tokens}, 0.97);
  }
  expect_speed_ups({drafter, /*replies=*/1, /*tokens=*/500}, 0.97);
  expect_speed_ups({drafter, /*replies=*/16, /*tokens=*/128}, 0.97);
}

TEST(Speculation, AHeadThatKeepsFailingLosesLittle) {
  expect_a_loss_under_three_percent(Drafter::kHead);
}

// Else a batch would lose what resting gains, on top of its budget.
TEST(Speculation, RepliesRestJustWhereTheyWouldWithoutAHead) {
  for (const ModelConfig& config :
       {in_q4_k(models::qwen3_6_35b_a3b()), models::qwen3_6_27b(), models::qwen3_5_0_8b()}) {
    const auto costs_with = [&](int drafts, const EngineOptions& options) {
      const Plan plan =
          record_model(config, nullptr, DType::kBF16, drafts, {}, options.speculation.head_drafts);
      return estimate_costs(fit_schedule(plan, config.context, Device::kCuda, options));
    };
    const StepCosts plain = costs_with(0, {.max_model_len = 512});
    const StepCosts with_head =
        costs_with(kMaxDrafts, {.max_model_len = 512, .speculation = kDefaultSpeculation});
    ASSERT_GT(with_head.upkeep, 0);
    for (int replies = 1; replies <= 256; ++replies) {
      for (int context = 0; context <= 512; context += 16) {
        ASSERT_EQ(with_head.quickest_batch(replies, context),
                  plain.quickest_batch(replies, context))
            << replies << " replies of " << context << " tokens, " << config.hidden_size << " wide";
      }
    }
  }
}

// Around here drafts break even, for one model and load or another. In a batch the time is that of
// the unluckiest reply, so it takes several runs to tell.
TEST(Speculation, AMiddlingHeadLosesLittle) {
  for (const double right_share : {0.2, 0.5, 0.67}) {
    expect_speed_ups({.right_share = right_share}, 0.97);
    for (const int replies : {4, 16}) {
      expect_speed_ups({.replies = replies, .right_share = right_share, .runs = 4}, 0.97);
    }
  }
}

TEST(Speculation, LookupsThatKeepFailingLoseLittle) {
  expect_a_loss_under_three_percent(Drafter::kLookup);
  expect_a_loss_under_three_percent(Drafter::kLongLookup);
}

TEST(Speculation, TheDepthFollowsAcceptanceAndLoad) {
  expect_speed_ups({.tokens = 400, .right_share = 0.8}, 1.2, /*least_in_q4_k=*/1.1);
  expect_speed_ups({.drafter = Drafter::kLongLookup, .right_share = 1}, 1.2);
  EXPECT_GT(speed_up(models::qwen3_6_27b(), Device::kCuda,
                     {.replies = 256, .tokens = 40, .right_share = 0.8}),
            0.97);
}

TEST(Speculation, AGainIsLentToOtherRepliesOnlyOnce) {
  Policy policy = kWithHead;
  policy.costs.model.row = 0.5;  // so that a draft among two replies costs half a token
  SimulatedEngine engine(kLimits, policy, 1);
  engine.set_right_share(1);
  engine.add({.prompt = text(10), .max_tokens = 1000});
  const SchedulerCounts& counts = engine.scheduler().counts();
  while (counts.accepted_drafts < 100) engine.step();

  engine.set_right_share(0);
  const int64_t before = counts.drafts;
  for (int i = 1; i <= 60; ++i) {
    engine.add({.prompt = text(2, i), .max_tokens = 6});
    do {
      engine.step();
    } while (engine.scheduler().running() > 1);
  }
  // What a reply may save pays for 24, and the allowances for about 30.
  EXPECT_THAT(counts.drafts - before, testing::AllOf(testing::Gt(10), testing::Lt(60)));
}

// Pearson's statistic for two samples of equal size, in standard deviations above its mean.
double excess_difference(const std::map<Tokens, std::array<int, 2>>& counts) {
  double statistic = 0;
  for (const auto& [tokens, count] : counts) {
    statistic += std::pow(count[0] - count[1], 2) / (count[0] + count[1]);
  }
  const auto freedom = static_cast<double>(counts.size() - 1);
  return (statistic - freedom) / std::sqrt(2 * freedom);
}

// The two engines get different seeds, so that only the distributions can agree.
void expect_the_distribution_of_plain_decoding(Device device) {
  constexpr int kReplies = 1000;
  const ModelConfig config = miniature(models::qwen3_5_0_8b());
  std::map<Tokens, std::array<int, 2>> counts;
  for (const int side : {0, 1}) {
    const int drafts = 3 * side;
    const Limits limits{.rows = 64,
                        .sequences = 8,
                        .outputs = 32,
                        .drafts = drafts,
                        .context = 64,
                        .pages = 8,
                        .slots = 8};
    Engine engine(make_schedule(record_model(config, nullptr, DType::kBF16, drafts, {}, drafts),
                                {device, limits}),
                  nullptr, {.recurrent = true, .draft_passes = drafts}, 2);
    for (int i = 0; i < kReplies; ++i) {
      engine.add({.prompt = {3},
                  .sampling = {.seed = random_bits(side, i),
                               .temperature = 1,
                               .top_k = 3,
                               .token_limit = 4},
                  .max_tokens = 5});
    }
    // These two are the ones that drafts stand for.
    for (const auto& [id, outcome] : run_until_idle(EngineView(engine))) {
      ++counts[{outcome.tokens[2], outcome.tokens[3]}][side];
    }
    const SchedulerCounts& totals = engine.scheduler().counts();
    EXPECT_GE(totals.accepted_drafts, side * kReplies / 4);
    EXPECT_GE(totals.drafts - totals.accepted_drafts, side * kReplies / 4);
  }
  EXPECT_GT(counts.size(), 8);
  EXPECT_LT(excess_difference(counts), 3.5);
}

TEST(Speculation, KeepsTheDistributionOnTheCpu) {
  expect_the_distribution_of_plain_decoding(Device::kCpu);
}

TEST(Speculation, KeepsTheDistributionOnCuda) {
  if (!probe_device(Device::kCuda)) GTEST_SKIP() << "needs a GPU";
  expect_the_distribution_of_plain_decoding(Device::kCuda);
}

}  // namespace
}  // namespace strait
