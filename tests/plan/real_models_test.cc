#include "support/real_models.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "model/model.h"

namespace strait {
namespace {

// What a config amounts to, which leaves out the fields that none of its layers use.
std::vector<std::string> describe(const ModelConfig& config) {
  std::vector<std::string> lines = {fmt::format(
      "{} context {} norms {} {} rope {} renormalise {}", config.architecture, config.context,
      config.norm_epsilon, config.norm_offset, config.rope.theta, config.moe.renormalise)};
  const Plan plan = record_model(config, nullptr, DType::kBF16, 0);
  for (const Weight& weight : plan.weights) {
    lines.push_back(fmt::format("{} {} {} x {} x {}", weight.name, name_of(weight.dtype),
                                weight.groups, weight.rows, weight.columns));
  }
  for (const Value& value : plan.values) {
    lines.push_back(fmt::format("{} {}", value.name, value.width));
  }
  return lines;
}

TEST(RealModels, MatchTheirReleasedConfigs) {
  const std::filesystem::path folder = STRAIT_SHARED_DIR "/configs";
  if (!std::filesystem::exists(folder)) GTEST_SKIP() << "../shared is absent";
  int compared = 0;
  for (const auto& [name, config] : models::all()) {
    const std::filesystem::path file = folder / (name + ".json");
    if (!std::filesystem::exists(file)) continue;
    ++compared;
    EXPECT_EQ(describe(config), describe(read_config(file))) << name;
  }
  EXPECT_GE(compared, 7);
}

}  // namespace
}  // namespace strait
