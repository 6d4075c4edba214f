#include "plan/step.h"

#include <string_view>

#include "base/error.h"

namespace strait {
namespace {

void require(bool holds, std::string_view rule) {
  if (!holds) fail("invalid step: {}", rule);
}

bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

bool is_run_of(int64_t first, int64_t count, int64_t most, int64_t size) {
  return within(count, 0, most) && within(first, 0, size - count);
}

void check_saves(const Sequence& sequence, const Step& step, const Limits& limits) {
  require(is_run_of(sequence.first_save, sequence.saves, kMaxSaves, std::ssize(step.saves)),
          "too many saves");
  int after = 0;
  for (const Save& save : step.saves_of(sequence)) {
    require(within(save.after, after + 1, sequence.rows - sequence.drafts),
            "the state can be saved only after a committed row, once, and in order");
    require(within(save.slot, 0, limits.slots - 1) && save.slot != sequence.slot,
            "no such slot to save in");
    after = save.after;
  }
}

void check_steering(const Step& step, const Limits& limits, int vocabulary) {
  const int64_t masks = std::ssize(step.masks) / mask_words(vocabulary);
  require(masks <= limits.masks() && step.masks.size() % mask_words(vocabulary) == 0,
          "too many masks, or part of one");
  require(std::ssize(step.biases) <= int64_t{limits.sequences} * kMaxBiases, "too many biases");
  for (const TokenBias& bias : step.biases) {
    require(within(bias.token, 0, vocabulary - 1), "a biased token is not in the vocabulary");
  }
  for (const Sequence& sequence : step.sequences) {
    require(is_run_of(sequence.first_bias, sequence.biases, kMaxBiases, std::ssize(step.biases)),
            "too many biases");
    require(is_run_of(sequence.first_mask, sequence.masks, sequence.outputs, masks),
            "no such mask, or more masks than outputs");
    require(within(sequence.top_logprobs, 0, std::min(kMaxTopLogprobs, vocabulary)),
            "too many of the likeliest tokens");
  }
}

void check_copies(const std::vector<CacheCopy>& copies, int count, const Limits& limits) {
  require(std::ssize(copies) <= limits.copies(), "too many copies");
  for (const CacheCopy& copy : copies) {
    require(
        within(copy.from, 0, count - 1) && within(copy.to, 0, count - 1) && copy.from != copy.to,
        "no such page or slot to copy");
  }
}

void check_sequence(const Sequence& sequence, const Step& step, const Limits& limits) {
  require(within(sequence.slot, 0, limits.slots - 1), "no such slot");
  require(sequence.rows > 0, "a sequence has no rows");
  require(within(sequence.outputs, 0, sequence.rows), "more outputs than rows");
  require(within(sequence.drafts, 0, limits.drafts), "too many drafts");
  require(sequence.drafts == 0 || (within(sequence.rows, sequence.drafts + 1, kMaxShortRows) &&
                                   sequence.outputs == sequence.rows),
          "drafts need a short sequence whose first row is no draft and whose rows are outputs");
  require(sequence.position >= kSlotLength, "a position is negative");
  const bool proposes = sequence.draft_row != kNoRow;
  require(!proposes || (sequence.outputs > 0 && step.draft_passes > 0),
          "a draft row needs an output and a pass");
  const int64_t end = int64_t{std::max(sequence.position, 0)} + sequence.rows +
                      (proposes ? step.draft_passes - 1 : 0);
  require(end <= limits.context, "a sequence passes the context length");
  require(
      within(sequence.first_page, 0, std::ssize(step.pages) - ceil_div<int64_t>(end, kPageTokens)),
      "a page table is too short");
}

}  // namespace

void StepResult::resize(int outputs, int sequences) {
  tokens.resize(outputs);
  logprobs.resize(outputs);
  accepted.resize(sequences);
  drafts.resize(static_cast<size_t>(sequences) * kMaxDrafts);
  ranks.resize(outputs);
  top.resize(static_cast<size_t>(outputs) * kMaxTopLogprobs);
}

StepShape shape_of(const Step& step) {
  StepShape shape;
  int64_t context = 0;
  for (const Sequence& sequence : step.sequences) {
    const bool is_short = sequence.rows <= kMaxShortRows;
    (is_short ? shape.short_sequences : shape.long_sequences) += 1;
    (is_short ? shape.short_rows : shape.long_rows) += sequence.rows;
    shape.outputs += sequence.outputs;
    shape.drafting += sequence.draft_row != kNoRow ? 1 : 0;
    context += std::max(sequence.position, 0);
  }
  shape.drafts_rare_tokens = step.drafts_rare_tokens;
  shape.draft_passes = shape.drafting > 0 ? step.draft_passes : 0;
  shape.context = static_cast<int>(context / std::max(shape.sequences(), 1));
  return shape;
}

void check_step(const Step& step, const Limits& limits, int vocabulary, int most_draft_passes) {
  require(within(step.draft_passes, 0, most_draft_passes), "too many draft passes");
  require(within(std::ssize(step.sequences), 1, limits.sequences), "no or too many sequences");
  require(std::ssize(step.tokens) <= limits.rows, "too many rows");
  require(std::ssize(step.targets) <= limits.outputs, "too many outputs");
  require(
      std::ssize(step.pages) <= int64_t{limits.sequences} * ceil_div(limits.context, kPageTokens),
      "the page tables are too long");
  int rows = 0;
  int outputs = 0;
  int draft_rows = 0;
  bool past_short = false;
  for (const Sequence& sequence : step.sequences) {
    check_sequence(sequence, step, limits);
    check_saves(sequence, step, limits);
    require(!past_short || sequence.rows > kMaxShortRows, "a short sequence follows a long one");
    past_short = sequence.rows > kMaxShortRows;
    require(sequence.first_row == rows && sequence.first_output == outputs,
            "rows and outputs must follow the order of the sequences");
    require(sequence.rows <= std::ssize(step.tokens) - rows, "a row has no token");
    require(sequence.draft_row == kNoRow || sequence.draft_row == draft_rows++,
            "draft rows must follow the order of the sequences");
    for (int i = 0; i < sequence.rows; ++i) {
      const int32_t token = step.tokens[rows + i];
      const int draft = i - (sequence.rows - sequence.drafts);
      require(within(token, i == 0 ? kLastSampled : 0, vocabulary - 1) ||
                  (within(draft, 0, most_draft_passes - 1) && token == proposed_draft(draft)),
              "a token is not in the vocabulary");
    }
    require(within(sequence.next_token, 0, vocabulary - 1), "a token is not in the vocabulary");
    rows += sequence.rows;
    outputs += sequence.outputs;
  }
  require(rows == std::ssize(step.tokens), "a token has no sequence");
  require(outputs == std::ssize(step.targets), "each output needs one entry in targets");
  for (const int32_t target : step.targets) {
    require(within(target, kNoTarget, vocabulary - 1), "a target is not in the vocabulary");
  }
  for (const int32_t page : step.pages) require(within(page, 0, limits.pages - 1), "no such page");
  require(std::ssize(step.saves) <= int64_t{limits.sequences} * kMaxSaves, "too many saves");
  check_steering(step, limits, vocabulary);
  check_copies(step.page_copies, limits.pages, limits);
  check_copies(step.slot_copies, limits.slots, limits);
}

}  // namespace strait
