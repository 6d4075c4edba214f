// What the MTP head adds to a released model's memory and steps.

#include <set>

#include "checkpoint/quantised/on_load.h"
#include "plan/real_schedules.h"

namespace strait {
namespace {

constexpr StepShape kDecode{.short_sequences = 1, .short_rows = 1, .outputs = 1, .context = 1000};
constexpr StepShape kRound{.short_sequences = 1,
                           .short_rows = 4,
                           .outputs = 4,
                           .context = 1000,
                           .drafting = 1,
                           .draft_passes = 3};

double bytes_moved(const Schedule& schedule, const StepShape& shape) {
  double bytes = 0;
  for (const LaunchCost& cost : make_ledger(schedule, shape).launches) bytes += cost.bytes;
  return bytes;
}

class DraftHeadLedger : public RealSchedule {
 protected:
  const Schedule plain_ = schedule_of(config(), device());
  const Schedule drafting_ =
      make_schedule(record_model(config(), nullptr, DType::kBF16, 3, {}, 3), plain_.options);
};

TEST_P(DraftHeadLedger, TakesOneLayersCacheAndLittleOfAStepWithoutDrafts) {
  const int64_t layers =
      std::ranges::count(config().layers, Mixer::kAttention, &LayerConfig::mixer);
  const int64_t history = kPageTokens * sizeof(int32_t);
  EXPECT_EQ(page_bytes(drafting_.plan) - page_bytes(plain_.plan),
            (page_bytes(plain_.plan) - history) / layers);
  EXPECT_LT(bytes_moved(drafting_, kDecode), 1.015 * bytes_moved(plain_, kDecode));
}

TEST_P(DraftHeadLedger, NarrowsItsOwnHeadAndWidensNothingNew) {
  const Ledger round = make_ledger(drafting_, kRound);
  const int64_t weights = int64_t{config().vocabulary} * config().hidden_size;
  EXPECT_EQ(ending_in(round, "lm_head.weight").at(0).bytes_read, 2 * weights);
  const int64_t common = int64_t{98304 + 512} * config().hidden_size;
  EXPECT_EQ(ending_in(round, "[common][narrowed]").at(0).bytes_read, 3 * common * 9 / 16);
  EXPECT_EQ(ending_in(round, "[rare][narrowed]").at(0).bytes_read, 0);

  const auto reasons = [](const Ledger& ledger) {
    std::set<WideReason> all;
    for (const LedgerEntry& entry : ledger.entries) {
      EXPECT_EQ(entry.dtype == DType::kF32, entry.reason != WideReason::kNone) << entry.name;
      if (entry.reason != WideReason::kQuantisationScales) all.insert(entry.reason);
    }
    return all;
  };
  EXPECT_EQ(reasons(round), reasons(make_ledger(plain_, kDecode)));
}

TEST_P(DraftHeadLedger, HasKernelsWhenEveryMatrixTakesAnFp8Input) {
  Plan plan = record_model(config(), nullptr, DType::kBF16, 3, {}, 3);
  for (Weight& weight : plan.weights) {
    if (!weight.is_matrix) continue;
    weight.format = Format::kFp8Block;
    weight.fp8_input = true;
  }
  EXPECT_LT(bytes_moved(make_schedule(plan, plain_.options), kRound),
            bytes_moved(drafting_, kRound));
}

TEST(DraftHeadOfASmallFile, DraftsFromTheModelsOwnHead) {
  ModelConfig config = models::qwen3_5_0_8b();
  config.hidden_size = 2048;
  config.recipe = named_recipe("q4_k");
  const Plan plan = record_model(config, nullptr, DType::kBF16, 3, {}, 3);
  EXPECT_EQ(plan.draft_passes, 3);
  EXPECT_EQ(std::ranges::count(plan.weights, config.vocabulary, &Weight::rows), 1);
  EXPECT_TRUE(std::ranges::none_of(plan.weights, [](const Weight& weight) {
    return weight.name.find("[common]") != std::string::npos;
  }));
}

INSTANTIATE_TEST_SUITE_P(, DraftHeadLedger,
                         RealSchedule::of({{"27b", models::qwen3_6_27b()},
                                           {"35b", models::qwen3_6_35b_a3b()},
                                           {"flash_next", models::qwen3_8_flash_next()}}),
                         RealSchedule::name);

}  // namespace
}  // namespace strait
