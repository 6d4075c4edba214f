#include "engine/steering.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <exception>
#include <span>
#include <utility>

namespace strait {
namespace {

bool leaves_a_token(std::span<const uint32_t> mask, std::span<const TokenBias> biases) {
  int64_t left = -std::ranges::count_if(biases, [&](const TokenBias& bias) {
    return bias.bias == -INFINITY && (mask[bias.token / 32] >> bias.token % 32 & 1) != 0;
  });
  return std::ranges::any_of(mask,
                             [&](uint32_t word) { return (left += std::popcount(word)) > 0; });
}

}  // namespace

std::vector<TokenBias> biases_before_min_tokens(const Request& request, int vocabulary) {
  std::vector<TokenBias> biases;
  for (const int32_t token : request.end_tokens) {
    if (token >= 0 && token < vocabulary) biases.push_back({token, -INFINITY});
  }
  biases.insert(biases.end(), request.biases.begin(), request.biases.end());
  std::ranges::stable_sort(biases, {}, &TokenBias::token);
  biases.erase(std::ranges::unique(biases, {}, &TokenBias::token).begin(), biases.end());
  return biases;
}

Steering::Steering(Request& request, int vocabulary)
    : vocabulary_(vocabulary),
      token_limit_(std::min(vocabulary, request.sampling.token_limit)),
      min_tokens_(request.min_tokens),
      early_biases_(min_tokens_ > 0 ? biases_before_min_tokens(request, vocabulary)
                                    : std::vector<TokenBias>()),
      biases_(std::move(request.biases)),
      filter_(std::move(request.filter)) {}

int Steering::room_for_drafts(int replied) const {
  // All the outputs of a step have the same biases.
  return replied < min_tokens_ ? min_tokens_ - replied - 1 : INT32_MAX;
}

void Steering::write(int replied, int unseen, Sequence& sequence, Step& step) {
  std::span<const TokenBias> biases = replied < min_tokens_ ? early_biases_ : biases_;
  if (needs_mask(unseen)) {
    const size_t first_word = step.masks.size();
    step.masks.resize(first_word + mask_words(vocabulary_));
    const std::span<uint32_t> mask = std::span(step.masks).subspan(first_word);
    std::ranges::fill(mask.first(token_limit_ / 32), ~0U);
    if (token_limit_ % 32 != 0) mask[token_limit_ / 32] = (1U << token_limit_ % 32) - 1;
    try {
      filter_->restrict(mask);
      sequence.first_mask = static_cast<int32_t>(first_word / mask.size());
      sequence.masks = 1;
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
    // Where the filter allows only banned tokens, it wins.
    if (!leaves_a_token(mask, biases)) biases = biases_;
    if (!leaves_a_token(mask, biases)) biases = {};
  }
  sequence.first_bias = static_cast<int32_t>(step.biases.size());
  sequence.biases = static_cast<int32_t>(biases.size());
  step.biases.insert(step.biases.end(), biases.begin(), biases.end());
}

void Steering::accept(int32_t token) {
  if (!filter_ || failed()) return;
  try {
    filter_->accept(token);
  } catch (const std::exception&) {
    failure_ = std::current_exception();
  }
}

}  // namespace strait
