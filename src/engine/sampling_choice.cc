#include "engine/sampling_choice.h"

#include <algorithm>
#include <string_view>

#include "base/refusal.h"

namespace strait {
namespace {

// Logits divided by less would overflow, and the draw is greedy long before.
constexpr float kLeastTemperature = 1e-5F;

void require(bool valid, std::string_view name, float value, std::string_view range) {
  if (valid) return;
  std::string field(name);
  std::ranges::replace(field, '-', '_');
  throw Refusal(Refusal::Kind::kInvalid,
                fmt::format("{} {} is out of range; give a value {}", name, value, range), field);
}

}  // namespace

Sampling choose_sampling(const GenerationConfig& wants, const GenerationConfig& defaults) {
  const auto choose = [&](auto field, auto otherwise) {
    return (wants.*field).value_or((defaults.*field).value_or(otherwise));
  };
  Sampling chosen;
  chosen.top_k = choose(&GenerationConfig::top_k, 0);
  chosen.top_p = choose(&GenerationConfig::top_p, 1.0F);
  chosen.min_p = choose(&GenerationConfig::min_p, 0.0F);
  const bool filtered = chosen.top_k > 0 || chosen.top_p < 1 || chosen.min_p > 0;
  chosen.temperature = choose(&GenerationConfig::temperature, filtered ? 1.0F : 0.0F);
  chosen.repetition_penalty = choose(&GenerationConfig::repetition_penalty, 1.0F);
  chosen.presence_penalty = choose(&GenerationConfig::presence_penalty, 0.0F);
  chosen.frequency_penalty = choose(&GenerationConfig::frequency_penalty, 0.0F);

  // Each test is written so that NaN fails it.
  require(chosen.temperature >= 0 && chosen.temperature <= 100, "temperature", chosen.temperature,
          "from 0 to 100");
  require(chosen.top_k >= -1, "top-k", static_cast<float>(chosen.top_k),
          "of 1 or more, or 0 to keep all");
  require(chosen.top_p > 0 && chosen.top_p <= 1, "top-p", chosen.top_p, "above 0 and at most 1");
  require(chosen.min_p >= 0 && chosen.min_p <= 1, "min-p", chosen.min_p, "from 0 to 1");
  require(chosen.repetition_penalty >= 0.01F && chosen.repetition_penalty <= 100,
          "repetition-penalty", chosen.repetition_penalty, "from 0.01 to 100");
  require(std::abs(chosen.presence_penalty) <= 2, "presence-penalty", chosen.presence_penalty,
          "from -2 to 2");
  require(std::abs(chosen.frequency_penalty) <= 2, "frequency-penalty", chosen.frequency_penalty,
          "from -2 to 2");

  chosen.top_k = std::max(chosen.top_k, 0);
  if (chosen.temperature < kLeastTemperature) chosen.temperature = 0;
  return chosen;
}

}  // namespace strait
