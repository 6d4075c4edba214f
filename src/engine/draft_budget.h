#pragma once

#include <algorithm>

namespace strait {

// What one reply may still spend on drafts, in the tokens that plain decoding would make in that
// time. Drafts are paid for as they are planned, and earn a token each if accepted. Nothing is
// advanced, since a reply may end at any token. So however wrong the estimates of their chances
// are, it never loses more than its allowances.
class DraftBudget {
 public:
  double tokens() const { return tokens_; }

  void pay(double tokens) { tokens_ -= tokens; }

  // `upkeep` is the share of the step that went to the head's cache.
  void note_step(int accepted, double upkeep) {
    const double allowance =
        std::max(allowed_ < kForFirstTries ? kEarlyLoss - upkeep : 0, kLateAllowance);
    allowed_ += allowance;
    tokens_ += accepted + allowance;
  }

 private:
  static constexpr double kEarlyLoss = 0.024;  // under 3% by a margin, as costs are estimates
  static constexpr double kForFirstTries = 1.25;
  static constexpr double kLateAllowance = 1.0 / 160;

  double tokens_ = 0;
  double allowed_ = 0;
};

}  // namespace strait
