#pragma once

#include <vector>

#include "backend/cpu/context.h"

namespace strait::cpu {

// The sequences and tokens of the step that runs, which change with each token that is drawn. Each
// function points the context at what the next launches work on.
class StepState {
 public:
  explicit StepState(const Limits& limits);

  // Replaces the stand-ins of the context's step, whose outcome goes to `result`.
  void open(Context& context, StepResult& result);
  // After Sample: counts the accepted drafts and notes how far the slots have come.
  void commit(Context& context);
  void open_draft_passes(Context& context);
  // After Propose.
  void take_drafts(Context& context, int pass);

 private:
  std::vector<Sequence> sequences_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> drafting_rows_;
  StepResult* result_ = nullptr;
  StepResult drawn_;  // by a draft pass
};

}  // namespace strait::cpu
