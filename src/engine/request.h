#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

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
  std::shared_ptr<DraftSource> drafts;

  // Reports each token of the prompt after the first, and generates nothing.
  bool score = false;

  // A turn of a conversation takes over the cache of the turn before and leaves its own behind.
  bool conversation = false;
  // How much of the prompt the next turn is sure to repeat. A recurrent state is saved there.
  int shared_prefix = 0;
};

// Fails if the prompt is empty, too long or not of this vocabulary.
void check_request(const Request& request, int context, int vocabulary);

enum class Finish : uint8_t { kNotYet, kEndToken, kMaxTokens, kContextFull };

struct TokenEvent {
  RequestId request = 0;
  int32_t token = 0;
  float logprob = 0;
  Finish finish = Finish::kNotYet;
};

}  // namespace strait
