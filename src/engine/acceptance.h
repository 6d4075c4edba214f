#pragma once

namespace strait {

// How likely one reply's next draft is to be accepted if those before it are.
class Acceptance {
 public:
  double chance() const {
    return (accepted_ + kHoped) / (accepted_ + rejected_ + kHoped + kFeared);
  }

  // Old rounds fade with every step. So a reply that has stopped drafting tries again now and then.
  void note_step(int drafts, int accepted) {
    accepted_ = accepted_ * kKept + accepted;
    rejected_ = rejected_ * kKept + (accepted < drafts ? 1 : 0);
  }

 private:
  static constexpr double kHoped = 1.5;
  static constexpr double kFeared = 0.5;
  static constexpr double kKept = 95.0 / 96;

  double accepted_ = 0;
  double rejected_ = 0;
};

}  // namespace strait
