#include "engine/sizing.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/error.h"
#include "base/format_bytes.h"
#include "engine/prefix_tree.h"
#include "model/model.h"
#include "support/real_models.h"

namespace strait {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

constexpr int64_t kMebibyte = 1 << 20;

class Sizing : public testing::Test {
 protected:
  Schedule fit(const EngineOptions& options, int64_t budget = INT64_MAX,
               Device device = Device::kCuda) const {
    return fit_schedule(plan_, config_.context, device, options, budget);
  }

  ModelConfig config_ = models::qwen3_5_0_8b();
  Plan plan_ = record_model(config_, nullptr, DType::kBF16, 0);
  Memory whole_ = fit({}).memory;
};

TEST_F(Sizing, TheContextIsTheModelsIfItFits) {
  const Limits limits = fit({}, whole_.total()).options.limits;
  EXPECT_EQ(limits.context, config_.context);
  EXPECT_EQ(limits.pages, pages_for(config_.context));
  EXPECT_EQ(limits.rows, 8192);
}

TEST_F(Sizing, TheContextIsCutToWhatFits) {
  const int64_t budget = whole_.total() - whole_.cache / 2;
  const Schedule schedule = fit({}, budget);
  EXPECT_LE(schedule.memory.total(), budget);
  EXPECT_NEAR(schedule.options.limits.context, config_.context / 2.0, config_.context / 50.0);
  EXPECT_EQ(schedule.options.limits.context, schedule.options.limits.pages * kPageTokens);
}

TEST_F(Sizing, SequencesSharePagesBeforeTheContextShrinks) {
  const Limits limits = fit({.max_num_seqs = 8}, whole_.total() + whole_.cache).options.limits;
  EXPECT_EQ(limits.context, config_.context);
  EXPECT_LT(limits.pages, 2 * pages_for(config_.context));
}

TEST_F(Sizing, StepsShrinkWhenTheWeightsBarelyFit) {
  const int64_t budget = whole_.weights + whole_.arena / 2;
  const Schedule schedule = fit({}, budget);
  EXPECT_LE(schedule.memory.total(), budget);
  EXPECT_LT(schedule.options.limits.rows, 8192);
}

TEST_F(Sizing, AContextThatWasAskedForIsNeverCut) {
  EXPECT_THAT([&] { fit({.max_model_len = config_.context}, whole_.total() - whole_.cache / 2); },
              ThrowsMessage<Error>(HasSubstr("lower --max-model-len")));
  EXPECT_THAT([&] { fit({.max_model_len = config_.context + 1}); },
              ThrowsMessage<Error>(HasSubstr("more than the model's context")));
}

TEST_F(Sizing, AModelTooLargeGetsTheNumbers) {
  EXPECT_THAT(
      [&] { fit({}, 1024 * kMebibyte); },
      ThrowsMessage<Error>(AllOf(HasSubstr(format_bytes(whole_.weights) + " of weights"),
                                 HasSubstr("1.00 GiB of GPU memory"), HasSubstr("smaller model"))));
}

TEST_F(Sizing, TheCpuArenaStaysWithinItsShareOfThePeakMemory) {
  for (const bool scores : {false, true}) {
    EXPECT_LT(fit({.threads = 2, .scores = scores}, INT64_MAX, Device::kCpu).memory.arena,
              96 * kMebibyte);
  }
}

TEST_F(Sizing, AServersDefaultsShrinkToAnyMemoryAndSaySo) {
  const Schedule roomy = fit(kServerOptions);
  EXPECT_EQ(roomy.options.limits.sequences, 256);
  EXPECT_THAT(describe_cuts(roomy, config_.context, kServerOptions), IsEmpty());

  for (const int64_t spare : {220, 1000, 6000}) {
    const int64_t budget = whole_.weights + spare * kMebibyte;
    const Schedule schedule = fit(kServerOptions, budget);
    const Limits& limits = schedule.options.limits;
    EXPECT_LE(schedule.memory.total(), budget);
    EXPECT_GT(limits.slots, limits.sequences);
    EXPECT_GE(limits.pages * page_bytes(plan_), 0.45 * schedule.memory.cache);
    EXPECT_THAT(describe_cuts(schedule, config_.context, kServerOptions),
                Contains(AllOf(HasSubstr("--max-num-seqs"),
                               EndsWith("from 256 to " + std::to_string(limits.sequences)))));
  }
}

TEST_F(Sizing, AValueThatDoesNotFitIsAnsweredWithOneThatDoes) {
  const int64_t budget = whole_.weights + 1000 * kMebibyte;
  const auto expect_remedy = [&](int EngineOptions::* field, int value, const std::string& flag) {
    EngineOptions options = kServerOptions;
    options.*field = value;
    std::string message;
    try {
      fit(options, budget);
    } catch (const Error& error) {
      message = error.what();
    }
    const std::string remedy = "lower " + flag + " to ";
    ASSERT_THAT(message, HasSubstr(remedy));
    options.*field = std::stoi(message.substr(message.find(remedy) + remedy.size()));
    EXPECT_GT(fit(options, budget).memory.total(), 0.95 * budget);
  };
  expect_remedy(&EngineOptions::max_model_len, config_.context, "--max-model-len");
  expect_remedy(&EngineOptions::max_num_seqs, 100, "--max-num-seqs");
  expect_remedy(&EngineOptions::max_saved_states, 100, "--max-saved-states");
}

TEST_F(Sizing, TheCpusPrefixCacheHasABudget) {
  EngineOptions options = kServerOptions;
  const auto policy = [&] { return choose_policy(fit(options, INT64_MAX, Device::kCpu), options); };
  EXPECT_LE(policy().extra_pages * page_bytes(plan_), 2048 * kMebibyte);
  EXPECT_LE(policy().saved_states * slot_bytes(plan_), 1024 * kMebibyte);
  options.prefix_cache_gib = 8;
  options.max_saved_states = 100;
  EXPECT_EQ(policy().extra_pages, 8192 * kMebibyte / page_bytes(plan_));
  EXPECT_EQ(policy().saved_states, 100);
}

TEST(Device, Float32MeansTheCpu) {
  EXPECT_EQ(choose_device({.dtype = DType::kF32}), Device::kCpu);
  EXPECT_THROW(choose_device({.device = Device::kCuda, .dtype = DType::kF32}), Error);
}

}  // namespace
}  // namespace strait
