#pragma once

namespace strait {

// What one reply may still spend on drafts, in the tokens that plain decoding would make in that
// time. Drafts are paid for as they are planned, and earn a token each if accepted. So however
// wrong the estimates of their chances are, it loses little more than the advance and allowances.
class DraftBudget {
 public:
  // A round goes deeper while it costs less than this. It leaves as much to each of the two that
  // may be planned before its result is known.
  double for_a_round() const { return tokens_ / 3; }

  void pay(double tokens) { tokens_ -= tokens; }
  void note_step(int accepted) { tokens_ += accepted + kAllowance; }

 private:
  static constexpr double kAdvance = 1;
  static constexpr double kAllowance = 1.0 / 160;

  double tokens_ = kAdvance;
};

}  // namespace strait
