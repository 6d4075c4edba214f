#include "plan/step.h"

#include <string_view>

#include "base/error.h"

namespace strait {
namespace {

void require(bool holds, std::string_view rule) {
  if (!holds) fail("invalid step: {}", rule);
}

bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

void check_sequence(const Sequence& sequence, const Step& step, const Limits& limits) {
  require(within(sequence.slot, 0, limits.slots - 1), "no such slot");
  require(sequence.rows > 0, "a sequence has no rows");
  require(within(sequence.outputs, 0, sequence.rows), "more outputs than rows");
  require(within(sequence.drafts, 0, limits.drafts), "too many drafts");
  require(sequence.drafts == 0 || (within(sequence.rows, sequence.drafts + 1, kMaxShortRows) &&
                                   sequence.outputs == sequence.rows),
          "drafts need a short sequence whose first row is no draft and whose rows are outputs");
  require(within(sequence.save_after, 0, sequence.rows - sequence.drafts),
          "the state can be saved only after a committed row");
  require(sequence.save_after == 0 || (within(sequence.save_slot, 0, limits.slots - 1) &&
                                       sequence.save_slot != sequence.slot),
          "no such slot to save in");
  require(sequence.position >= kSlotLength, "a position is negative");
  const int64_t end = int64_t{std::max(sequence.position, 0)} + sequence.rows;
  require(end <= limits.context, "a sequence passes the context length");
  require(
      within(sequence.first_page, 0, std::ssize(step.pages) - ceil_div<int64_t>(end, kPageTokens)),
      "a page table is too short");
}

}  // namespace

StepShape shape_of(const Step& step) {
  StepShape shape;
  int64_t context = 0;
  for (const Sequence& sequence : step.sequences) {
    const bool is_short = sequence.rows <= kMaxShortRows;
    (is_short ? shape.short_sequences : shape.long_sequences) += 1;
    (is_short ? shape.short_rows : shape.long_rows) += sequence.rows;
    shape.outputs += sequence.outputs;
    context += std::max(sequence.position, 0);
  }
  shape.context = static_cast<int>(context / std::max(shape.sequences(), 1));
  return shape;
}

void check_step(const Step& step, const Limits& limits, int vocabulary) {
  require(within(std::ssize(step.sequences), 1, limits.sequences), "no or too many sequences");
  require(std::ssize(step.tokens) <= limits.rows, "too many rows");
  require(std::ssize(step.targets) <= limits.outputs, "too many outputs");
  require(
      std::ssize(step.pages) <= int64_t{limits.sequences} * ceil_div(limits.context, kPageTokens),
      "the page tables are too long");
  int rows = 0;
  int outputs = 0;
  bool past_short = false;
  for (const Sequence& sequence : step.sequences) {
    check_sequence(sequence, step, limits);
    require(!past_short || sequence.rows > kMaxShortRows, "a short sequence follows a long one");
    past_short = sequence.rows > kMaxShortRows;
    require(sequence.first_row == rows && sequence.first_output == outputs,
            "rows and outputs must follow the order of the sequences");
    require(sequence.rows <= std::ssize(step.tokens) - rows, "a row has no token");
    for (int i = 0; i < sequence.rows; ++i) {
      require(within(step.tokens[rows + i], i == 0 ? kLastSampled : 0, vocabulary - 1),
              "a token is not in the vocabulary");
    }
    rows += sequence.rows;
    outputs += sequence.outputs;
  }
  require(rows == std::ssize(step.tokens), "a token has no sequence");
  require(outputs == std::ssize(step.targets), "each output needs one entry in targets");
  for (const int32_t target : step.targets) {
    require(within(target, kNoTarget, vocabulary - 1), "a target is not in the vocabulary");
  }
  for (const int32_t page : step.pages) require(within(page, 0, limits.pages - 1), "no such page");
}

}  // namespace strait
