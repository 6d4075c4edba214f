#include "engine/steering.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <exception>
#include <span>
#include <utility>

namespace strait {
namespace {

bool allows(std::span<const uint32_t> mask, int32_t token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

bool leaves_a_token(std::span<const uint32_t> mask, std::span<const TokenBias> biases) {
  int64_t left = -std::ranges::count_if(biases, [&](const TokenBias& bias) {
    return bias.bias == -INFINITY && allows(mask, bias.token);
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

std::span<const uint32_t> Steering::add_mask(Step& step) {
  step.masks.resize(step.masks.size() + mask_words(vocabulary_));
  const std::span<uint32_t> mask = std::span(step.masks).last(mask_words(vocabulary_));
  std::ranges::fill(mask.first(token_limit_ / 32), ~0U);
  if (token_limit_ % 32 != 0) mask[token_limit_ / 32] = (1U << token_limit_ % 32) - 1;
  if (needs_mask(0)) filter_->restrict(mask);
  return mask;
}

// Takes the filter through the drafts for as long as it allows them, and then back.
int Steering::mask_drafts(std::span<const int32_t> drafts, std::span<const TokenBias> biases,
                          Step& step) {
  const size_t words = mask_words(vocabulary_);
  const size_t before = step.masks.size();
  int kept = 0;
  filter_->mark();
  try {
    for (; kept < std::ssize(drafts) && allows(std::span(step.masks).last(words), drafts[kept]);
         ++kept) {
      filter_->accept(drafts[kept]);
      if (!leaves_a_token(add_mask(step), biases)) break;
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The reply fails only if it really takes this draft, and then in a later step.
  }
  step.masks.resize(before + kept * words);
  filter_->rewind();
  return kept;
}

int Steering::write(int replied, int unseen, std::span<const int32_t> drafts, Sequence& sequence,
                    Step& step) {
  std::span<const TokenBias> biases = replied < min_tokens_ ? early_biases_ : biases_;
  auto kept = static_cast<int>(drafts.size());
  if (needs_mask(unseen + kept)) {
    const size_t first_word = step.masks.size();
    kept = 0;
    try {
      const std::span<const uint32_t> mask = add_mask(step);
      // Where the filter allows only banned tokens, it wins.
      if (!leaves_a_token(mask, biases)) {
        biases = leaves_a_token(mask, biases_) ? std::span<const TokenBias>(biases_)
                                               : std::span<const TokenBias>();
      } else if (!drafts.empty()) {
        kept = mask_drafts(drafts, biases, step);
      }
      sequence.first_mask = static_cast<int32_t>(first_word / mask.size());
      sequence.masks = 1 + kept;
    } catch (const std::exception&) {
      failure_ = std::current_exception();
      step.masks.resize(first_word);
    }
  }
  sequence.first_bias = static_cast<int32_t>(step.biases.size());
  sequence.biases = static_cast<int32_t>(biases.size());
  step.biases.insert(step.biases.end(), biases.begin(), biases.end());
  return kept;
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
