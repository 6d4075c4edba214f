#include "engine/sizing.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/error.h"
#include "engine/cache_accounts.h"
#include "model/model.h"
#include "support/real_models.h"

namespace strait {
namespace {

using testing::AllOf;
using testing::HasSubstr;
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

TEST(Device, Float32MeansTheCpu) {
  EXPECT_EQ(choose_device({.dtype = DType::kF32}), Device::kCpu);
  EXPECT_THROW(choose_device({.device = Device::kCuda, .dtype = DType::kF32}), Error);
}

}  // namespace
}  // namespace strait
