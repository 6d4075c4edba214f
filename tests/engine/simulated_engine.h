#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "engine/scheduler.h"
#include "engine/traffic.h"

namespace strait {

// The scheduler on a make-believe device. The logits are a hash of all that the sequence's pages
// hold, and a step fails the test if it breaks a rule of plan/step.h.
class SimulatedEngine {
 public:
  static constexpr int kVocabulary = 100;

  SimulatedEngine(const Limits& limits, const Policy& policy, int steps_in_flight);

  RequestId add(Request request) { return scheduler_.add(std::move(request)); }
  void cancel(RequestId id) { scheduler_.cancel(id); }
  void clear_prefix_cache() { scheduler_.clear_prefix_cache(); }
  std::span<const TokenEvent> step();
  Outcome run(Request request) { return run_alone(EngineView(*this), std::move(request)); }

  // The head knows what will be drawn where no mask applies, and says so in this share of drafts.
  void set_right_share(double share) { right_share_ = share; }

  const Scheduler& scheduler() const { return scheduler_; }
  const std::vector<Step>& steps() const { return steps_; }

 private:
  static constexpr int32_t kUnknown = -2;

  struct Slot {
    std::vector<int32_t> tokens;  // that the state stands for
    SlotProgress progress;
  };

  void copy(const Step& step);
  void run(const Step& step, const Sequence& sequence, StepResult& result);
  void propose(const Step& step, const Sequence& sequence, StepResult& result);

  Limits limits_;
  int steps_in_flight_;
  double right_share_ = 0.75;
  Scheduler scheduler_;
  std::vector<int32_t> cells_;  // the tokens of all pages
  std::vector<Slot> slots_;
  std::deque<StepResult> results_;
  StepResult collected_;
  std::vector<Step> steps_;
};

// Tokens for the simulated engine. Texts of different kinds differ from their first token on.
std::vector<int32_t> text(int length, int kind = 0);

}  // namespace strait
