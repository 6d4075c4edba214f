#pragma once

#include <algorithm>
#include <cmath>

namespace strait {

// What one reply may still spend on drafts, in the tokens that plain decoding would make in that
// time. Drafts are paid for as they are planned, and earn a token each if accepted. Nothing is
// advanced, since a reply may end at any token. So however wrong the estimates of their chances
// are, no more is lost than the allowances.
class DraftBudget {
 public:
  double tokens() const { return tokens_; }

  void pay(double tokens) { tokens_ -= tokens; }

  // `upkeep` is the share of the step that went to the head's cache.
  void note_step(int accepted, double upkeep, bool alone) {
    if (!alone) {
      const double before = std::sqrt(1.0 + accepted_in_batches_);
      accepted_in_batches_ += accepted;
      tokens_ -= kHeldBack * (std::sqrt(1.0 + accepted_in_batches_) - before);
    }
    const double allowance = std::max(kMostLoss - upkeep, kLeastAllowance);
    tokens_ = std::min(tokens_ + accepted + allowance, kMostSaved);
  }

 private:
  static constexpr double kMostLoss = 0.024;  // under 3% by a margin, as costs are estimates
  static constexpr double kLeastAllowance = 0.004;
  static constexpr double kMostSaved = 12;  // so that earlier gains pay for little bad luck
  // A batch lasts as long as its unluckiest reply, which trails the others by a multiple of the
  // root of their accepted drafts. So that much of a gain is not spent.
  static constexpr double kHeldBack = 1.5;

  double tokens_ = 0;
  int accepted_in_batches_ = 0;
};

}  // namespace strait
