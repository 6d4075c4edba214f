#pragma once

#include <cmath>
#include <cstdint>

#include "base/random.h"

namespace strait {

inline constexpr int kMaxTopLogprobs = 20;

// Added to a token's logit. Minus infinity bans the token.
struct TokenBias {
  int32_t token = 0;
  float bias = 0;
};

struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;
};

// How a token is drawn from a row of logits, in this order:
//  1. Ids from `token_limit` on and those that a mask forbids are dropped. The others are biased,
//     then penalised.
//  2. At temperature 0 the highest wins, and the lowest id among equals.
//  3. Otherwise logits are divided by the temperature. Min-p, top-k and then top-p, which sees the
//     survivors renormalised, each drop what lies below a threshold; ties with it stay.
//  4. The highest sum of logit and gumbel_noise() wins.
// So a draw depends on the seed and the position, and not on the batch or on earlier draws.
struct Sampling {
  uint64_t seed = 0;
  float temperature = 0;
  int32_t top_k = 0;  // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;  // on tokens of the prompt and of the reply
  float presence_penalty = 0;    // these two on tokens of the reply
  float frequency_penalty = 0;
  int32_t prompt_length = 0;
  int32_t token_limit = INT32_MAX;  // embedding tables are padded with rows that have no text

  STRAIT_PORTABLE bool has_penalties() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }

  // For a token that is in the sequence so far, `in_reply` times of them past the prompt.
  STRAIT_PORTABLE float penalise(float logit, int in_reply) const {
    logit = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    if (in_reply == 0) return logit;
    return logit - presence_penalty - frequency_penalty * static_cast<float>(in_reply);
  }

  // `position` is that of the row which the logits come from.
  STRAIT_PORTABLE float gumbel_noise(int position, int token) const {
    return -logf(-logf(random_unit(random_bits(seed, position), token)));
  }
};

}  // namespace strait
