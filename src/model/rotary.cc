#include "model/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace strait {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// 0 at `from`, 1 at `to`, and level beyond them.
double ramp(double x, double from, double to) {
  return std::clamp((x - from) / (to == from ? 0.001 : to - from), 0.0, 1.0);
}

double yarn_share(const RopeConfig& rope, int pair) {
  const auto pair_that_makes = [&](double turns) {
    return rope.size * std::log(rope.original_context / (turns * kTurn)) /
           (2 * std::log(rope.theta));
  };
  double low = pair_that_makes(rope.fast_turns);
  double high = pair_that_makes(rope.slow_turns);
  if (rope.truncate) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  return ramp(pair, std::max(low, 0.0), std::min(high, rope.size - 1.0));
}

// How much of the slowing down applies to a pair, from 0 to 1.
double scaled_share(const RopeConfig& rope, int pair, double frequency) {
  switch (rope.scaling) {
    case RopeScaling::kNone:
      return 0;
    case RopeScaling::kLinear:
      return 1;
    case RopeScaling::kYarn:
      return yarn_share(rope, pair);
    case RopeScaling::kLlama3:
      return 1 - ramp(rope.original_context * frequency / kTurn, rope.slow_turns, rope.fast_turns);
  }
  return 0;
}

}  // namespace

RotarySpec rotary_spec(const RopeConfig& rope) {
  RotarySpec spec{.magnitude = static_cast<float>(rope.magnitude)};
  for (int pair = 0; 2 * pair < rope.size; ++pair) {
    // Rounded step by step as in training: far into a sequence, a frequency's last bit shows.
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(rope.size);
    float frequency = 1 / std::pow(static_cast<float>(rope.theta), exponent);
    if (!rope.divisors.empty()) frequency /= rope.divisors[pair];
    const double share = scaled_share(rope, pair, frequency);
    spec.frequencies.push_back(static_cast<float>(frequency * (1 - share + share / rope.factor)));
  }
  return spec;
}

}  // namespace strait
