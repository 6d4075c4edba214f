#include "backend/reference/reference.h"

#include <algorithm>

#include "backend/reference/maths.h"

namespace strait::reference {

Reference::Reference(const Plan& plan, const TensorSource* source, InputRounding round_input)
    : plan_(plan),
      source_(source),
      round_input_(std::move(round_input)),
      values_(plan.values.size()) {}

void Reference::forward(const Step& step, const std::vector<Op>& ops, const Observer& observer) {
  step_ = step;
  step_.draft_passes = shape_of(step).draft_passes;
  ops_ = ops;
  next_op_ = 0;
  pass_ = kNoPass;
  rows_.clear();
  output_rows_.clear();
  for (const CacheCopy& copy : step.page_copies) copy_page(copy);
  for (const CacheCopy& copy : step.slot_copies) copy_slot(copy);
  for (int index = 0; index < std::ssize(step_.sequences); ++index) {
    Sequence& sequence = step_.sequences[index];
    const SlotProgress& progress = progress_[sequence.slot];
    if (sequence.position == kSlotLength) sequence.position = progress.length;
    for (int i = 0; i < sequence.rows; ++i) {
      int32_t& token = step_.tokens[sequence.first_row + i];
      token = progress.resolve(token);
      rows_.push_back({index, sequence.position + i, token});
      if (i >= sequence.rows - sequence.outputs) output_rows_.push_back(sequence.first_row + i);
    }
  }
  run_to_logits(observer);
}

bool Reference::run_to_logits(const Observer& observer) {
  while (next_op_ < ops_.size()) {
    const Op& op = ops_[next_op_++];
    if (std::holds_alternative<op::SelectDrafting>(op) && step_.draft_passes == 0) break;
    std::visit([this](const auto& typed) { run(typed); }, op);
    for (const ValueId id : operands_of(op).writes) {
      if (plan_.values[id].persistent()) continue;
      if (plan_.values[id].dtype == DType::kBF16) {
        for (float& element : values_[id].data) element = bf16_to_float(float_to_bf16(element));
      }
      observer(id, values_[id]);
    }
    if (std::holds_alternative<op::Sample>(op) || std::holds_alternative<op::Propose>(op))
      return true;
  }
  return false;
}

std::vector<int32_t> Reference::commit(std::span<const int32_t> tokens) {
  std::vector<int32_t> accepted;
  next_tokens_.clear();
  for (const Sequence& sequence : step_.sequences) {
    const auto token = [&](int row) { return step_.tokens[sequence.first_row + row]; };
    const auto drawn_from = [&](int row) { return tokens[sequence.output_of(row)]; };
    accepted.push_back(sequence.accepted_drafts(token, drawn_from));
    const int rows = sequence.rows - sequence.drafts + accepted.back();
    progress_[sequence.slot].length = sequence.position + rows;
    if (sequence.outputs > 0) progress_[sequence.slot].last_token = drawn_from(rows - 1);
    for (int row = 0; row < sequence.rows; ++row) {
      next_tokens_.push_back(sequence.token_after(row, token, drawn_from));
    }
    for (const Save& save : step_.saves_of(sequence)) {
      progress_[save.slot].length = sequence.position + save.after;
    }
  }
  return accepted;
}

bool Reference::next_draft_pass(const Observer& observer) {
  return pass_ < step_.draft_passes && run_to_logits(observer);
}

void Reference::take_drafts(std::span<const int32_t> drafts) {
  for (Sequence& sequence : step_.sequences) {
    progress_[sequence.slot].drafts[pass_] = drafts[sequence.draft_row];
    rows_[sequence.draft_row].position = ++sequence.position;
  }
  next_tokens_.assign(drafts.begin(), drafts.end());
  ++pass_;
}

std::vector<int32_t> Reference::history(const Row& row) const {
  const SlotProgress& progress = progress_.at(step_.sequences[row.sequence].slot);
  const bool drafting = pass_ != kNoPass;
  std::vector<int32_t> tokens(row.position + (drafting ? 2 : 1));
  for (int p = 0; p < std::ssize(tokens); ++p) {
    tokens[p] = drafting && p >= progress.length ? progress.token_at(p)
                                                 : tokens_.at(place(row.sequence, p));
  }
  return tokens;
}

void Reference::copy_page(CacheCopy copy) {
  for (int64_t token = 0; token < kPageTokens; ++token) {
    const int64_t from = int64_t{copy.from} * kPageTokens + token;
    const int64_t to = int64_t{copy.to} * kPageTokens + token;
    if (!tokens_.contains(from)) continue;
    tokens_[to] = tokens_[from];
    for (auto& [id, cache] : caches_) {
      cache.resize(std::max(std::ssize(cache), to + 1));
      cache[to] = cache[from];
    }
  }
}

void Reference::copy_slot(CacheCopy copy) {
  progress_[copy.to] = progress_[copy.from];
  for (const auto& [place, kept] : states_) {
    if (place.second == copy.from) states_[{place.first, copy.to}] = kept;
  }
}

Table& Reference::make(ValueId value) {
  const Value& described = plan_.values[value];
  const bool outputs = described.extent == Extent::kOutputs;
  return values_[value] =
             Table(outputs ? std::ssize(output_rows_) : std::ssize(rows_), described.width);
}

Table Reference::read(WeightId id, int64_t first, int64_t count) const {
  const Weight& weight = plan_.weights[id];
  Table table(count, weight.columns);
  constexpr int64_t kWorkOfAnElement = 16;
  constexpr int64_t kBatch = 32;  // rows
  const int64_t row_bytes = weight.loaded_row_bytes();
  parallel_for(ceil_div(count, kBatch), kWorkOfAnElement * std::ssize(table.data),
               [&](int64_t batch) {
                 const int64_t rows = std::min(kBatch, count - batch * kBatch);
                 std::vector<std::byte> stored(rows * row_bytes);
                 read_rows(weight, source_, first + batch * kBatch, rows, stored.data());
                 for (int64_t row = 0; row < rows; ++row) {
                   row_to_floats(weight, &stored[row * row_bytes], table[batch * kBatch + row]);
                 }
               });
  return table;
}

const Table& Reference::weight(WeightId id, int group) {
  Table& table = weights_[{id, group}];
  const int64_t rows = plan_.weights[id].rows;
  if (table.data.empty()) table = read(id, group * rows, rows);
  return table;
}

Table Reference::product(WeightId matrix, int group, Table x) {
  if (round_input_) round_input_(plan_.weights[matrix], x);
  return multiply(weight(matrix, group), x);
}

int64_t Reference::place(int sequence, int position) const {
  const int64_t page = step_.pages[step_.sequences[sequence].first_page + position / kPageTokens];
  return page * kPageTokens + position % kPageTokens;
}

void Reference::scan(ValueId state, int64_t size, const std::function<void(int, State&)>& advance) {
  for (const Sequence& sequence : step_.sequences) {
    std::map<int, State>& kept = states_[{state, sequence.slot}];
    State current = sequence.position == 0 ? State(size) : std::move(kept.at(sequence.position));
    kept.clear();
    for (int done = 1; done <= sequence.rows; ++done) {
      advance(sequence.first_row + done - 1, current);
      const int length = sequence.position + done;
      if (done >= sequence.rows - sequence.drafts) kept[length] = current;
      const int saved = slot_saved_after(step_.saves_of(sequence), done);
      if (saved != kNoSlot) states_[{state, saved}] = {{length, current}};
    }
  }
}

}  // namespace strait::reference
