#include "engine/engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "engine/small_models.h"
#include "engine/traffic.h"
#include "model/model.h"

namespace strait {
namespace {

std::vector<models::Named> small_models() {
  return {{"dense_hybrid", miniature(models::qwen3_5_0_8b())},
          {"moe_hybrid", miniature(models::qwen3_6_35b_a3b())},
          {"flash_next", miniature(models::qwen3_8_flash_next())},
          {"attention_only", miniature(models::smollm2_135m())}};
}

Schedule schedule_for(const ModelConfig& config, DType dtype, Device device, const Limits& limits) {
  const int passes = config.draft_head ? limits.drafts : 0;
  return make_schedule(record_model(config, nullptr, dtype, limits.drafts, {}, passes),
                       {device, limits});
}

class EngineTraffic : public testing::TestWithParam<models::Named> {
 protected:
  void expect_logprobs_within_bf16_bound(Device device);
};

TEST_P(EngineTraffic, GivesTheTokensOfLoneRunsInF32) {
  const ModelConfig& config = GetParam().config;
  Engine lone(schedule_for(config, DType::kF32, Device::kCpu, lone_limits()), nullptr);
  Coverage coverage;
  for (const uint32_t seed : traffic_seeds(14, 2)) {
    if (HasFailure()) return;
    SCOPED_TRACE(seed);
    Engine engine(schedule_for(config, DType::kF32, Device::kCpu, tight_limits(seed)), nullptr,
                  tight_policy(seed, is_recurrent(lone.schedule().plan)),
                  1 + static_cast<int>(seed % 2));
    engine.backend().poison(true);
    expect_tokens_of_lone_runs(
        play_traffic(seed, config.vocabulary, EngineView(engine), EngineView(lone)));
    coverage.add(engine.scheduler().counts());
  }
  coverage.expect_every_path();
}

// The log-probabilities of the tokens that the request gave, by scoring them in one step.
std::vector<float> rescore(Engine& engine, const Played& played) {
  Request request{.prompt = played.request.prompt, .max_tokens = 0, .score = true};
  const std::vector<int32_t>& tokens = played.outcome.tokens;
  if (played.request.score) request.prompt.resize(1);
  request.prompt.insert(request.prompt.end(), tokens.begin(), tokens.end());
  const std::vector<float> all = run_alone(EngineView(engine), request).logprobs;
  return {all.end() - std::ssize(tokens), all.end()};
}

struct Errors {
  double sum = 0;
  double worst = 0;

  void add(const std::vector<float>& logprobs, const std::vector<float>& exact) {
    for (size_t i = 0; i < exact.size(); ++i) {
      const double error = std::abs(logprobs[i] - exact[i]);
      sum += error;
      worst = std::max(worst, error);
    }
  }
};

// In bf16 a near-tie may go either way, so tokens cannot be compared. Instead, what traffic gave
// must be about as close to f32 as a lone, cold run over the same tokens is.
void EngineTraffic::expect_logprobs_within_bf16_bound(Device device) {
  const ModelConfig& config = GetParam().config;
  Engine exact(schedule_for(config, DType::kF32, Device::kCpu, lone_limits()), nullptr);
  Engine lone(schedule_for(config, DType::kBF16, device, lone_limits()), nullptr);
  Coverage coverage;
  Errors in_traffic;
  Errors alone;
  for (const uint32_t seed : traffic_seeds(6, 2)) {
    Engine engine(schedule_for(config, DType::kBF16, device, tight_limits(seed)), nullptr,
                  tight_policy(seed, is_recurrent(lone.schedule().plan)), 2);
    engine.backend().poison(true);
    for (const Played& played :
         play_traffic(seed, config.vocabulary, EngineView(engine), EngineView(lone))) {
      if (played.outcome.tokens.empty()) continue;
      const std::vector<float> truth = rescore(exact, played);
      in_traffic.add(played.outcome.logprobs, truth);
      alone.add(rescore(lone, played), truth);
    }
    coverage.add(engine.scheduler().counts());
  }
  EXPECT_LE(in_traffic.sum, 1.5 * alone.sum);
  EXPECT_LE(in_traffic.worst, 3 * alone.worst);
  coverage.expect_every_path();
}

TEST_P(EngineTraffic, StaysWithinTheBf16BoundOnTheCpu) {
  expect_logprobs_within_bf16_bound(Device::kCpu);
}

TEST_P(EngineTraffic, StaysWithinTheBf16BoundOnCuda) {
  if (!probe_device(Device::kCuda)) GTEST_SKIP() << "needs a GPU";
  expect_logprobs_within_bf16_bound(Device::kCuda);
}

INSTANTIATE_TEST_SUITE_P(Models, EngineTraffic, testing::ValuesIn(small_models()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace strait
