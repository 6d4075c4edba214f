#include "engine/request_check.h"

#include <algorithm>
#include <cmath>

#include "base/refusal.h"
#include "engine/steering.h"

namespace strait {
namespace {

// The cache keeps a copy of each salt.
constexpr int kMaxSaltBytes = 1024;

template <class... Args>
[[noreturn]] void refuse(const char* field, fmt::format_string<Args...> text, Args&&... args) {
  throw Refusal(Refusal::Kind::kInvalid, fmt::format(text, std::forward<Args>(args)...), field);
}

void check_token(int32_t token, int vocabulary, const char* field) {
  if (token < 0 || token >= vocabulary) {
    refuse(field, "token id {} is not in the vocabulary; use ids from 0 to {}", token,
           vocabulary - 1);
  }
}

void check_prompt(const Request& request, int context, int vocabulary) {
  const int64_t length = std::ssize(request.prompt);
  const bool replies = !request.score || request.max_tokens != 0;
  if (!replies && length < 2) {
    refuse("prompt", "scoring needs at least two tokens; give a longer text");
  }
  if (length == 0) refuse("prompt", "the prompt is empty; give some text");
  if (const int most = replies ? context - 1 : context; length > most) {
    throw Refusal(
        Refusal::Kind::kPromptTooLong,
        fmt::format(
            "prompt is too long: {} tokens > {} maximum, as the context holds {}{}; shorten "
            "it, or raise --max-model-len if the model allows",
            length, most, context, replies ? ", the reply included" : ""));
  }
  for (const int32_t token : request.prompt) check_token(token, vocabulary, "prompt");
}

void check_biases(const Request& request, int vocabulary) {
  std::vector<TokenBias> biases = request.biases;
  std::ranges::sort(biases, {}, &TokenBias::token);
  for (const auto& [token, bias] : biases) {
    check_token(token, vocabulary, "logit_bias");
    if (!(bias < INFINITY)) {
      refuse("logit_bias", "the bias of token {} is {}; give a finite number", token, bias);
    }
  }
  if (const auto twice = std::ranges::adjacent_find(biases, {}, &TokenBias::token);
      twice != biases.end()) {
    refuse("logit_bias", "token {} has two biases; give it one", twice->token);
  }

  if (request.min_tokens > 0) biases = biases_before_min_tokens(request, vocabulary);
  if (std::ssize(biases) > kMaxBiases) {
    refuse("logit_bias", "{} tokens are biased or banned and the limit is {}; name fewer",
           biases.size(), kMaxBiases);
  }
  const int usable = std::min(vocabulary, request.sampling.token_limit);
  const auto is_ban = [&](const TokenBias& bias) {
    return bias.bias == -INFINITY && bias.token < usable;
  };
  if (std::ranges::count_if(biases, is_ban) == usable) {
    refuse("logit_bias", "every token is banned; allow at least one");
  }
}

}  // namespace

void check_request(const Request& request, int context, int vocabulary) {
  check_prompt(request, context, vocabulary);
  if (request.max_tokens < (request.score ? 0 : 1)) {
    refuse("max_tokens", "a reply of at most {} tokens is empty; allow 1 or more",
           request.max_tokens);
  }
  if (request.min_tokens < 0 || request.min_tokens > request.max_tokens) {
    refuse("min_tokens", "min_tokens is {}; give a number from 0 to max_tokens, which is {}",
           request.min_tokens, request.max_tokens);
  }
  if (const int most = std::min(kMaxTopLogprobs, vocabulary);
      request.top_logprobs < 0 || request.top_logprobs > most) {
    refuse("top_logprobs", "{} of the likeliest tokens were asked for; ask for 0 to {}",
           request.top_logprobs, most);
  }
  if (std::ssize(request.cache_salt) > kMaxSaltBytes) {
    refuse("cache_salt", "the cache salt has {} bytes; shorten it to {}", request.cache_salt.size(),
           kMaxSaltBytes);
  }
  check_biases(request, vocabulary);
}

}  // namespace strait
