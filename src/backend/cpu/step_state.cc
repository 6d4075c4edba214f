#include "backend/cpu/step_state.h"

namespace strait::cpu {

StepState::StepState(const Limits& limits) {
  sequences_.reserve(limits.sequences);
  tokens_.reserve(limits.rows);
  drafting_rows_.reserve(limits.sequences);
  drawn_.tokens.resize(limits.sequences);
}

void StepState::open(Context& context, StepResult& result) {
  const Step& step = context.step;
  sequences_.assign(step.sequences.begin(), step.sequences.end());
  tokens_.assign(step.tokens.begin(), step.tokens.end());
  for (Sequence& sequence : sequences_) {
    const SlotProgress& progress = *context.progress[sequence.slot];
    if (sequence.position == kSlotLength) sequence.position = progress.length;
    for (int32_t& token : std::span(tokens_).subspan(sequence.first_row, sequence.rows)) {
      token = progress.resolve(token);
    }
  }
  context.sequences = sequences_;
  context.tokens = tokens_;
  context.shape = shape_of(step);
  context.result = result_ = &result;
  result.resize(context.shape.outputs, context.shape.sequences());
}

void StepState::commit(Context& context) {
  for (size_t index = 0; index < sequences_.size(); ++index) {
    const Sequence& sequence = sequences_[index];
    int32_t* tokens = &tokens_[sequence.first_row];
    const auto token = [&](int row) { return tokens[row]; };
    const auto sampled = [&](int row) { return result_->tokens[sequence.output_of(row)]; };
    const int accepted = result_->accepted[index] = sequence.accepted_drafts(token, sampled);
    const int committed = sequence.rows - sequence.drafts;
    const int folded = sequence.position + committed;
    *context.progress[sequence.slot] = {
        folded + accepted, folded, sequence.outputs > 0 ? sampled(committed + accepted - 1) : 0};
    for (const Save& save : context.step.saves_of(sequence)) {
      const int saved = sequence.position + save.after;
      *context.progress[save.slot] = {saved, saved, 0};
    }
    for (int row = 0; row < sequence.rows; ++row)
      tokens[row] = sequence.token_after(row, token, sampled);
  }
}

void StepState::open_draft_passes(Context& context) {
  std::erase_if(sequences_, [](const Sequence& sequence) { return sequence.draft_row == kNoRow; });
  drafting_rows_.clear();
  for (Sequence& sequence : sequences_) {
    const int length = context.progress[sequence.slot]->length;
    drafting_rows_.push_back(sequence.first_row + length - 1 - sequence.position);
    sequence = sequence.in_draft_pass(length);
  }
  context.sequences = sequences_;
  context.tokens = drawn_.tokens;
  context.shape = context.shape.of_draft_pass();
  context.result = &drawn_;
  context.drafting_rows = drafting_rows_;
}

void StepState::take_drafts(Context& context, int pass) {
  for (Sequence& sequence : sequences_) {
    const int32_t draft = drawn_.tokens[sequence.draft_row];
    context.progress[sequence.slot]->drafts[pass] = draft;
    result_->drafts[sequence.draft_row * kMaxDrafts + pass] = draft;
    ++sequence.position;
  }
}

}  // namespace strait::cpu
