#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <span>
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

  // Whether the next step has to wait for those in flight. They leave the reply with `replied`
  // tokens and up to `unsure` more, and its last row comes `ahead` tokens after those seen.
  bool must_see(int replied, int unsure, int ahead) const {
    return needs_mask(ahead) || (replied < min_tokens_ && replied + unsure >= min_tokens_);
  }
  // The most drafts that one step can check after `replied` tokens.
  int room_for_drafts(int replied) const;

  // Adds the biases and the masks for the token after `replied` others, `unseen` of them in flight,
  // and for that after each draft. Returns how many of the drafts are worth checking.
  int write(int replied, int unseen, std::span<const int32_t> drafts, Sequence& sequence,
            Step& step);
  void accept(int32_t token);
  // Once the filter has thrown, no further token counts.
  bool failed() const { return failure_ != nullptr; }
  std::exception_ptr failure() const { return failure_; }

 private:
  bool needs_mask(int unseen) const { return filter_ && filter_->free_tokens() <= unseen; }
  std::span<const uint32_t> add_mask(Step& step);
  int mask_drafts(std::span<const int32_t> drafts, std::span<const TokenBias> biases, Step& step);

  int vocabulary_;
  int token_limit_;
  int min_tokens_;
  std::vector<TokenBias> early_biases_;
  std::vector<TokenBias> biases_;
  std::shared_ptr<TokenFilter> filter_;
  std::exception_ptr failure_;
};

}  // namespace strait
