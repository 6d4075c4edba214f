#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "engine/scheduler.h"

namespace strait {

// The scheduler on a make-believe device. A token is a hash of all that the sequence's pages hold,
// and a step fails the test if it breaks a rule of plan/step.h.
class SimulatedEngine {
 public:
  static constexpr int kVocabulary = 100;

  SimulatedEngine(const Limits& limits, bool recurrent, int steps_in_flight);

  RequestId add(Request request) { return scheduler_.add(std::move(request)); }
  void cancel(RequestId id) { scheduler_.cancel(id); }
  std::span<const TokenEvent> step();

  const Scheduler& scheduler() const { return scheduler_; }
  const std::vector<Step>& steps() const { return steps_; }

 private:
  struct Slot {
    std::vector<int32_t> tokens;  // that the state stands for
    int folded = 0;
    int32_t last_token = 0;
    bool after_drafts = false;
  };

  void run(const Step& step, const Sequence& sequence, StepResult& result);

  Limits limits_;
  bool recurrent_;
  int steps_in_flight_;
  Scheduler scheduler_;
  std::vector<int32_t> cells_;  // of all pages
  std::vector<Slot> slots_;
  std::deque<StepResult> results_;
  std::vector<Step> steps_;
};

}  // namespace strait
