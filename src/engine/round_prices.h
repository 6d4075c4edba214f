#pragma once

#include "engine/step_costs.h"

namespace strait {

// What drafts add to one step of so many replies, in the tokens that plain decoding would make in
// that time.
class RoundPrices {
 public:
  // Without drafts the step would hold `plain_replies`. `context` is the sequences' mean length.
  RoundPrices(const StepCosts& costs, bool with_rare_tokens, int replies, int plain_replies,
              int context)
      : costs_(costs),
        pass_(with_rare_tokens ? costs.draft_with_rare_tokens : costs.draft),
        replies_(replies),
        context_(context),
        plain_rate_(plain_replies / costs.model.seconds(plain_replies, plain_replies, context)),
        several_(replies == 1 ? costs.model.several : 0),
        entry_(plain_replies < replies ? plain_rate_ * checking(0) - replies
                                       : plain_rate_ * several_) {}

  // Of having any drafts: a lone reply loses its quicker kernels, and in a batch none can rest.
  double entry() const { return entry_; }

  // Of so many drafts on top of those that the step has, the entry aside.
  double rows(int has, int more) const {
    return plain_rate_ * (checking(has + more) - checking(has) - (has == 0 ? several_ : 0));
  }

  // Of one pass of the head, for so many of the replies.
  double pass(int replies) const { return plain_rate_ * pass_.seconds(replies, replies, context_); }

  // For the tokens that a lookup goes on from.
  double wait() const { return plain_rate_ * costs_.waiting(replies_); }

 private:
  double checking(int drafts) const {
    return costs_.model.seconds(replies_, replies_ + drafts, context_);
  }

  const StepCosts& costs_;
  const StepCosts::Pass& pass_;
  int replies_;
  int context_;
  double plain_rate_;
  double several_;
  double entry_;
};

}  // namespace strait
