#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/token_filter.h"
#include "plan/sampling.h"

namespace strait {

// Guesses how a sequence goes on. Wrong guesses cost time and never change a token.
class DraftSource {
 public:
  virtual ~DraftSource() = default;

  // Fills the front of `drafts` with what may follow `tokens`, and returns how many it wrote.
  virtual int propose(std::span<const int32_t> tokens, std::span<int32_t> drafts) = 0;
};

using RequestId = int64_t;

struct Request {
  std::vector<int32_t> prompt;
  Sampling sampling;           // the scheduler fills in prompt_length
  int max_tokens = INT32_MAX;  // cut to the room that the context leaves
  std::vector<int32_t> end_tokens;
  std::shared_ptr<DraftSource> drafts;  // in place of prompt lookup

  int min_tokens = 0;             // the end tokens are banned until the reply has so many
  std::vector<TokenBias> biases;  // at most one for a token
  std::shared_ptr<TokenFilter> filter;
  int top_logprobs = 0;  // the likeliest tokens to report with each one

  // Also reports each token of the prompt after the first. Only then may max_tokens be 0.
  bool score = false;

  int priority = 0;        // lower starts sooner and is preempted later
  std::string cache_salt;  // requests share cached tokens only if theirs are equal
  // Prompt lengths at which later requests are likely to part from this one. A recurrent
  // state is saved there, room permitting.
  std::vector<int> fork_points;
};

// kFilterFailed comes with no token.
enum class Finish : uint8_t { kNotYet, kEndToken, kMaxTokens, kContextFull, kFilterFailed };

// A request has left the queue for the first time.
struct StartEvent {
  RequestId request = 0;
  int cached_tokens = 0;
};

struct TokenEvent {
  RequestId request = 0;
  int32_t token = 0;
  float logprob = 0;
  Finish finish = Finish::kNotYet;
  bool of_prompt = false;
  int rank = 0;                       // from 1; 0 unless top_logprobs was asked for
  std::span<const TokenLogprob> top;  // valid as long as the event
  std::exception_ptr failure;         // what the filter threw, with kFilterFailed
};

}  // namespace strait
