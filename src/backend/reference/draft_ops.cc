// The ops that only a draft head has.

#include <algorithm>
#include <cmath>

#include "backend/reference/reference.h"

namespace strait::reference {

void Reference::run(const op::EmbedNext& op) {
  Table& out = make(op.out);
  for (int64_t r = 0; r < out.rows; ++r) {
    std::ranges::copy(read(op.table, next_tokens_[r], 1).data, out[r].begin());
  }
}

void Reference::run(const op::Concatenate& op) {
  Table& out = make(op.out);
  for (int64_t r = 0; r < out.rows; ++r) {
    auto place = out[r].begin();
    for (const ValueId part : op.parts) place = std::ranges::copy(values_[part][r], place).out;
  }
}

void Reference::run(const op::Split& op) {
  for (int64_t index = 0; index < std::ssize(op.parts); ++index) {
    Table& part = make(op.parts[index]);
    for (int64_t r = 0; r < part.rows; ++r) {
      std::ranges::copy(piece(values_[op.x][r], index, part.width), part[r].begin());
    }
  }
}

void Reference::run(const op::SelectDrafting& op) {
  std::erase_if(step_.sequences,
                [](const Sequence& sequence) { return sequence.draft_row == kNoRow; });
  Table& out = values_[op.out] = Table(std::ssize(step_.sequences), values_[op.x].width);
  rows_.clear();
  output_rows_.clear();
  for (Sequence& sequence : step_.sequences) {
    const int length = progress_[sequence.slot].length;
    const int row = sequence.first_row + length - 1 - sequence.position;
    std::ranges::copy(values_[op.x][row], out[sequence.draft_row].begin());
    sequence = sequence.in_draft_pass(length);
    rows_.push_back({sequence.draft_row, sequence.position, step_.tokens[row]});
    output_rows_.push_back(sequence.draft_row);
  }
  pass_ = 0;
}

void Reference::run(const op::Propose& op) {
  logits_ = Table(std::ssize(rows_), plan_.vocabulary);
  for (int64_t r = 0; r < logits_.rows; ++r) {
    for (int token = 0, common = 0; token < logits_.width; ++token) {
      logits_[r][token] = !op.rare.holds(token) ? values_[op.logits][r][common++]
                          : step_.drafts_rare_tokens
                              ? values_[op.rare_logits][r][token - op.rare.first]
                              : -INFINITY;
    }
  }
}

}  // namespace strait::reference
