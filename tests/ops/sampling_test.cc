// CheckedRun holds every token and logprob against the reference on the back end's own logits.
// These tests give it the settings to do that with.

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "backend/reference/sampler.h"
#include "ops/checked_run.h"
#include "ops/test_models.h"

namespace strait::sampling_test {
namespace {

constexpr Limits kLimits{.rows = 256,
                         .sequences = 64,
                         .outputs = 64,
                         .drafts = 3,
                         .context = 256,
                         .pages = 80,
                         .slots = 64};

std::vector<Sampling> filters() {
  return {{},
          {.top_k = 5, .top_p = 0.5F, .min_p = 0.5F},  // greedy all the same
          {.token_limit = 777},
          {.temperature = 1},
          {.temperature = 0.01F},
          {.temperature = 3, .token_limit = 300},
          {.temperature = 1, .token_limit = 1},
          {.temperature = 1, .top_k = 1},
          {.temperature = 5, .top_k = 2},
          {.temperature = 5, .top_k = 20},
          {.temperature = 9, .top_k = 700},
          {.temperature = 2, .top_k = 1 << 20},
          {.temperature = 2, .top_k = 50, .token_limit = 30},
          {.temperature = 1, .top_p = 1e-6F},
          {.temperature = 0.5F, .top_p = 0.3F},
          {.temperature = 1, .top_p = 0.95F},
          {.temperature = 4, .top_p = 0.2F},
          {.temperature = 1, .min_p = 1},
          {.temperature = 2, .min_p = 0.3F},
          {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F},
          {.temperature = 3, .top_k = 400, .top_p = 0.3F},
          {.temperature = 2, .top_p = 0.4F, .min_p = 0.05F},
          {.temperature = 2, .top_k = 40, .top_p = 0.6F, .min_p = 0.4F, .token_limit = 900}};
}

// All at once, then a few at a time, which a GPU gives to other kernels.
void draw_with_each(CheckedRun& run, const std::vector<Sampling>& settings) {
  for (const size_t batch : {settings.size(), size_t{5}}) {
    std::vector<Turn> turns;
    for (int slot = 0; slot < std::ssize(settings); ++slot) {
      turns.push_back({.slot = slot, .sampling = settings[slot]});
      turns.back().sampling.seed = random_bits(batch, slot);
      if (turns.size() == batch || slot + 1 == std::ssize(settings)) {
        run.step(std::exchange(turns, {}));
      }
    }
  }
}

using Draws = DeviceTest;

TEST_P(Draws, PassTheFilters) {
  CheckedRun run(record(3), device(), kLimits);
  draw_with_each(run, filters());
  run.expect_same_when_replayed();
}

// With few survivors of about equal weight, one too many or too few soon changes a draw.
TEST_P(Draws, StopAtTheEdgeOfEachFilter) {
  Plan plan = record(3);
  const int draws = plan.vocabulary > 100'000 ? 12 : kLimits.sequences;  // for the time they take
  CheckedRun run(std::move(plan), device(), kLimits);
  for (const Sampling& sampling :
       std::vector<Sampling>{{.temperature = 9, .top_k = 2},
                             {.temperature = 9, .top_k = 7},
                             {.temperature = 4, .min_p = 0.6F},
                             {.temperature = 1, .top_p = 0.4F},
                             {.temperature = 9, .top_k = 6, .top_p = 0.6F},
                             {.temperature = 4, .top_p = 0.5F, .min_p = 0.6F}}) {
    std::vector<Turn> turns(draws, {.sampling = sampling});
    for (int slot = 0; slot < draws; ++slot) {
      turns[slot].slot = slot;
      turns[slot].sampling.seed = slot;
    }
    run.step(turns);
  }
}

TEST_P(Draws, CountPenalties) {
  // Among few tokens, which the sequences repeat, each penalty changes the draw.
  constexpr int kFew = 24;
  const std::vector<Sampling> settings = {
      {.repetition_penalty = 3, .prompt_length = 10, .token_limit = kFew},
      {.presence_penalty = 6, .prompt_length = 50, .token_limit = kFew},
      {.frequency_penalty = 1.5F, .prompt_length = 7, .token_limit = kFew},
      {.temperature = 0.8F,
       .top_k = 4,
       .top_p = 0.9F,
       .repetition_penalty = 1.3F,
       .presence_penalty = 1.5F,
       .frequency_penalty = 0.7F,
       .prompt_length = 30,
       .token_limit = kFew},
      // Rewards lift tokens from anywhere in the vocabulary.
      {.repetition_penalty = 0.2F, .prompt_length = 60},
      {.temperature = 1, .presence_penalty = -12, .prompt_length = 58}};
  CheckedRun run(record(3), device(), kLimits);
  for (int slot = 0; slot < std::ssize(settings); ++slot) {
    Turn turn{.slot = slot, .rows = slot == 0 ? 12 : 62, .outputs = 2, .sampling = settings[slot]};
    for (int i = 0; i < turn.rows && turn.sampling.token_limit == kFew; ++i) {
      turn.tokens.push_back(run.script().pick(0, kFew - 1));
    }
    run.step({turn});
  }
  // An output counts the rows above it in its own step, drafts too, and none below.
  for (const int drafts : {0, 0, 3, 0}) {
    std::vector<Turn> turns;
    turns.reserve(settings.size());
    for (int slot = 0; slot < std::ssize(settings); ++slot) {
      turns.push_back({.slot = slot,
                       .rows = drafts + 1,
                       .drafts = drafts,
                       .follow = true,
                       .tokens = {0, 5, 5, 9},
                       .sampling = settings[slot]});
      turns.back().tokens.resize(drafts + 1);
    }
    run.step(turns);
  }
  run.expect_same_when_replayed();
}

TEST_P(Draws, GiveWayToTargets) {
  Plan plan = record(3);
  const int32_t last = plan.vocabulary - 1;
  CheckedRun run(std::move(plan), device(), kLimits);
  const Sampling strict{.temperature = 0.5F, .top_k = 1, .presence_penalty = 2, .token_limit = 9};
  run.step({{.rows = 4, .outputs = 4, .targets = {0, last, kNoTarget, 256}, .sampling = strict}});
  run.step({{.rows = 12, .outputs = 10, .targets = {last, kNoTarget, 3, 255}}, {.slot = 1}});
}

TEST_P(Draws, ObeyBiasesAndMasks) {
  Plan plan = record(3);
  const int32_t last = plan.vocabulary - 1;
  CheckedRun run(std::move(plan), device(), kLimits);
  const auto some_tokens = [&](int count) {
    std::set<int32_t> tokens = {0, last};
    while (std::ssize(tokens) < count) tokens.insert(run.script().pick(0, last));
    return std::vector(tokens.begin(), tokens.end());
  };
  std::vector<Turn> turns;
  for (const Sampling& sampling :
       std::vector<Sampling>{{},
                             {.temperature = 1, .token_limit = last},
                             {.temperature = 2, .top_k = 20, .top_p = 0.8F},
                             {.repetition_penalty = 2, .presence_penalty = 1}}) {
    for (const auto& [biased, masked] : {std::pair(true, false), {false, true}, {true, true}}) {
      Turn turn{
          .slot = static_cast<int>(turns.size()), .rows = 3, .outputs = 3, .sampling = sampling};
      for (const int32_t token : biased ? some_tokens(700) : std::vector<int32_t>()) {
        const int bias = run.script().pick(-10, 10);
        turn.biases.push_back({token, bias < -5 ? -INFINITY : static_cast<float>(bias)});
      }
      if (masked) turn.allowed = {some_tokens(12), some_tokens(600)};
      turns.push_back(turn);
    }
  }
  run.step(turns);
  run.step({turns[5], turns[1]});

  const StepResult forced =
      run.step({{.biases = {{last, 100}}},
                {.slot = 1, .biases = {{5, 100}}, .allowed = {{33}}},
                {.slot = 2, .biases = {{7, -INFINITY}}, .allowed = {{7, 8}}}});
  EXPECT_EQ(forced.tokens, (std::vector<int32_t>{last, 33, 8}));
  run.expect_same_when_replayed();
}

TEST_P(Draws, ComeWithRanksAndTheLikeliestTokens) {
  CheckedRun run(record(3), device(), kLimits);
  const Sampling hot{.temperature = 3, .top_k = 500};
  run.step({{.top_logprobs = 1}, {.slot = 1}, {.slot = 2, .sampling = hot, .top_logprobs = 5}});
  run.step({{.rows = 12, .outputs = 4, .targets = {0, 1002, 3}, .top_logprobs = kMaxTopLogprobs},
            {.slot = 1, .sampling = hot, .allowed = {{4, 9}}, .top_logprobs = 3}});
}

using Ties = DeviceTest;

TEST_P(Ties, StayWithTheThreshold) {
  CheckedRun run(record(3), device(), kLimits);
  draw_with_each(run, filters());
  run.step({{.sampling = {.temperature = 1}, .top_logprobs = kMaxTopLogprobs}});
  const reference::Floats logits = run.logits()[0];
  EXPECT_EQ(std::ranges::min(logits), std::ranges::max(logits));
}

using Frequencies = DeviceTest;

TEST_P(Frequencies, FollowTheDistribution) {
  constexpr int kKept = 8;
  constexpr int kSteps = 40;
  constexpr float kTemperature = 0.9F;
  CheckedRun run(record(3), device(), kLimits);
  std::map<int32_t, int> counts;
  uint64_t seed = 0;  // neighbouring seeds must give unrelated draws
  for (int step = 0; step < kSteps; ++step) {
    std::vector<Turn> turns(kLimits.sequences, {.restart = true, .tokens = {7}});
    for (int slot = 0; slot < kLimits.sequences; ++slot) {
      turns[slot].slot = slot;
      turns[slot].sampling = {.seed = seed++, .temperature = kTemperature, .top_k = kKept};
    }
    for (const int32_t token : run.step(turns).tokens) ++counts[token];
  }

  const reference::Floats logits = run.logits()[0];
  const std::vector<int32_t> best = reference::likeliest(logits, kKept);
  double total = 0;
  for (const int32_t token : best) total += std::exp(logits[token] / kTemperature);
  double chi_square = 0;
  for (const int32_t token : best) {
    const double expected =
        kSteps * kLimits.sequences * double{std::exp(logits[token] / kTemperature)} / total;
    chi_square += std::pow(counts[token] - expected, 2) / expected;
  }
  EXPECT_EQ(std::ssize(counts), kKept);
  EXPECT_LT(chi_square, 24.3);  // chance passes it once in a thousand, at 7 degrees of freedom
}

auto on_samplers(int vocabulary, float spread, InstructionSets sets) {
  return testing::ValuesIn(cases({test_models::sampler(vocabulary, spread)}, sets));
}

INSTANTIATE_TEST_SUITE_P(Odd, Draws, on_samplers(1003, 3, InstructionSets::kAll), case_name);
INSTANTIATE_TEST_SUITE_P(Real, Draws, on_samplers(248320, 3, InstructionSets::kBest), case_name);
INSTANTIATE_TEST_SUITE_P(, Ties, on_samplers(5003, 0, InstructionSets::kAll), case_name);
INSTANTIATE_TEST_SUITE_P(, Frequencies, on_samplers(1003, 3, InstructionSets::kBest), case_name);

}  // namespace
}  // namespace strait::sampling_test
