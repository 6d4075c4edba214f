#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

#include "engine/request.h"
#include "plan/step.h"

namespace strait {

// The request's biases, with a ban on each end token, by rising token.
std::vector<TokenBias> biases_before_min_tokens(const Request& request, int vocabulary);

// What narrows one reply's tokens: its biases, its least length and its filter.
class Steering {
 public:
  // Takes the biases and the filter out of the request.
  Steering(Request& request, int vocabulary);

  bool has_filter() const { return filter_ != nullptr; }
  // Whether the next token to sample has to wait for the `unseen` ones before it.
  bool must_see(int unseen) const { return unseen > 0 && needs_mask(unseen); }
  // The most drafts that one step can check after `replied` tokens.
  int room_for_drafts(int replied) const;

  // Adds the biases and the mask for the token after `replied` others, `unseen` of them in flight.
  void write(int replied, int unseen, Sequence& sequence, Step& step);
  void accept(int32_t token);
  // Once the filter has thrown, no further token counts.
  bool failed() const { return failure_ != nullptr; }
  std::exception_ptr failure() const { return failure_; }

 private:
  bool needs_mask(int unseen) const { return filter_ && filter_->free_tokens() <= unseen; }

  int vocabulary_;
  int token_limit_;
  int min_tokens_;
  std::vector<TokenBias> early_biases_;
  std::vector<TokenBias> biases_;
  std::shared_ptr<TokenFilter> filter_;
  std::exception_ptr failure_;
};

}  // namespace strait
