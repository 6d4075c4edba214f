#include "backend/reference/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numeric>

namespace strait::reference {
namespace {

constexpr double kDropped = -std::numeric_limits<double>::infinity();

void penalise(std::vector<double>& scores, const Sampling& sampling,
              std::span<const int32_t> history) {
  std::map<int32_t, int> times_in_reply;
  for (int position = 0; position < std::ssize(history); ++position) {
    times_in_reply[history[position]] += position >= sampling.prompt_length ? 1 : 0;
  }
  for (const auto& [token, times] : times_in_reply) {
    double& score = scores[token];
    score = score > 0 ? score / sampling.repetition_penalty : score * sampling.repetition_penalty;
    if (times > 0) score -= sampling.presence_penalty + double{sampling.frequency_penalty} * times;
  }
}

// The lowest score that min-p, top-k and top-p leave.
double threshold(std::vector<double> scores, const Sampling& sampling, double slack) {
  const double highest = std::ranges::max(scores);
  double lowest = kDropped;
  const auto drop_below = [&](double limit) {
    lowest = std::clamp(limit, lowest, highest);
    std::erase_if(scores, [&](double score) { return score < lowest; });
  };
  if (sampling.min_p > 0) drop_below(highest + std::log(sampling.min_p) - slack);
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(scores)) {
    const auto last = scores.begin() + sampling.top_k - 1;
    std::ranges::nth_element(scores, last, std::greater());
    drop_below(*last - std::max(slack, 0.0));
  }
  if (sampling.top_p < 1) {
    std::ranges::sort(scores, std::greater());
    double total = 0;
    for (const double score : scores) total += std::exp(score - highest);
    double kept = 0;
    for (const double score : scores) {
      kept += std::exp(score - highest);
      if (kept >= (sampling.top_p + slack) * total) return score;
    }
  }
  return lowest;
}

}  // namespace

std::vector<float> steer(Floats logits, const Step& step, const Sequence& sequence, int output) {
  std::vector<float> steered(logits.begin(), logits.end());
  for (const TokenBias& bias : step.biases_of(sequence)) steered[bias.token] += bias.bias;
  const int mask = sequence.mask_of(output);
  const int vocabulary = static_cast<int>(logits.size());
  for (int token = 0; mask >= 0 && token < vocabulary; ++token) {
    const uint32_t word = step.masks[mask * mask_words(vocabulary) + token / 32];
    if ((word >> token % 32 & 1) == 0) steered[token] = kDropped;
  }
  return steered;
}

std::vector<double> token_scores(Floats logits, const Sampling& sampling,
                                 std::span<const int32_t> history, double slack) {
  std::vector<double> scores(logits.begin(), logits.end());
  penalise(scores, sampling, history);
  for (size_t token = sampling.token_limit; token < scores.size(); ++token)
    scores[token] = kDropped;
  if (sampling.temperature == 0) return scores;

  for (double& score : scores) score /= sampling.temperature;
  const double lowest = threshold(scores, sampling, slack);
  const int position = static_cast<int>(history.size()) - 1;
  for (int token = 0; token < std::ssize(scores); ++token) {
    double& score = scores[token];
    score = score < lowest ? kDropped : score + sampling.gumbel_noise(position, token);
  }
  return scores;
}

int32_t first_highest(const std::vector<double>& scores) {
  return static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
}

std::vector<int32_t> likeliest(Floats logits, int count) {
  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::partial_sort(tokens, tokens.begin() + count, std::less(),
                            [&](int32_t token) { return std::pair(-logits[token], token); });
  tokens.resize(count);
  return tokens;
}

double log_probability(Floats logits, int32_t token) {
  const float highest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - highest);
  return logits[token] - highest - std::log(total);
}

}  // namespace strait::reference
