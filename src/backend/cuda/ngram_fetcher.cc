#include "backend/cuda/ngram_fetcher.h"

#include <algorithm>
#include <future>
#include <thread>

namespace strait::cuda {
namespace {

// Fewer rows take less time than starting a thread does.
constexpr int kRowsAThread = 16;

}  // namespace

NgramFetcher::NgramFetcher(const Schedule& schedule, const TensorSource* source)
    : dtype_(schedule.plan.dtype) {
  const Plan& plan = schedule.plan;
  for (const Op& op : plan.ops) {
    if (const auto* ngrams = std::get_if<op::EmbedNgrams>(&op)) {
      tables_.push_back({ngrams, HostTable(plan.weights[ngrams->table], source),
                         plan.values[ngrams->out].row_bytes()});
      most_heads_ = std::max(most_heads_, ngrams->hash.heads());
    }
  }
  if (tables_.empty()) return;
  const Limits& limits = schedule.options.limits;
  history_.resize(int64_t{limits.pages} * kPageTokens);
  tokens_.reserve(limits.rows);
  found_.resize(int64_t{limits.rows} * most_heads_);
}

int64_t NgramFetcher::row_bytes(const Plan& plan) {
  int64_t bytes = 0;
  for (const Op& op : plan.ops) {
    if (const auto* ngrams = std::get_if<op::EmbedNgrams>(&op))
      bytes += plan.values[ngrams->out].row_bytes();
  }
  return bytes;
}

bool NgramFetcher::needs_progress(const Step& step) const {
  return !tables_.empty() &&
         (std::ranges::count(step.sequences, kSlotLength, &Sequence::position) > 0 ||
          std::ranges::min(step.tokens) <= kLastSampled);
}

void NgramFetcher::fetch(const Step& step, const SlotProgress* progress, std::byte* target) {
  if (tables_.empty()) return;
  for (const CacheCopy& copy : step.page_copies) {
    std::copy_n(&token_at(&copy.from, 0), kPageTokens, &token_at(&copy.to, 0));
  }
  tokens_.clear();
  for (const Sequence& sequence : step.sequences) {
    const int32_t* pages = &step.pages[sequence.first_page];
    const int first =
        sequence.position == kSlotLength ? progress[sequence.slot].length : sequence.position;
    for (int i = 0; i < sequence.rows; ++i) {
      token_at(pages, first + i) =
          progress[sequence.slot].resolve(step.tokens[sequence.first_row + i]);
      tokens_.push_back({pages, first + i});
    }
  }

  const auto rows = static_cast<int>(tokens_.size());
  static const auto cores = static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
  const int each = std::max(kRowsAThread, ceil_div(rows, std::min(cores, 32)));
  std::vector<std::future<void>> others;
  for (int first = each; first < rows; first += each) {
    others.push_back(std::async(std::launch::async, &NgramFetcher::fetch_rows, this, first,
                                std::min(first + each, rows), target));
  }
  fetch_rows(0, std::min(each, rows), target);
  for (std::future<void>& other : others) other.get();
}

void NgramFetcher::fetch_rows(int first, int end, std::byte* target) {
  for (const Table& table : tables_) {
    const int heads = table.op->hash.heads();
    const std::span found =
        std::span(found_).subspan(int64_t{first} * most_heads_, int64_t{end - first} * heads);
    for (int row = first; row < end; ++row) {
      const auto [pages, position] = tokens_[row];
      table.op->hash.find_rows(
          position, [&](int at) { return token_at(pages, at); },
          found.subspan((row - first) * heads, heads));
    }
    table.rows.gather(found, dtype_, target + first * table.row_bytes);
    target += std::ssize(tokens_) * table.row_bytes;
  }
}

}  // namespace strait::cuda
