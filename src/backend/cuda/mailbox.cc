#include "backend/cuda/mailbox.h"

#include <algorithm>

#include "backend/cuda/ngram_fetcher.h"

namespace strait::cuda {

template <class T>
T* Mailbox::pin(int64_t count) {
  return reinterpret_cast<T*>(memory_.emplace_back(allocate_pinned(count * sizeof(T))).get());
}

std::span<const CacheRegion> Mailbox::pin_regions(const Schedule& schedule, Extent extent) {
  const std::vector<CacheRegion> regions = cache_regions(schedule, extent);
  auto* pinned = pin<CacheRegion>(std::ssize(regions));
  return {pinned, std::ranges::copy(regions, pinned).out};
}

Mailbox::Mailbox(const Schedule& schedule) : done_(make_event(cudaEventDisableTiming)) {
  const Limits& limits = schedule.options.limits;
  tables_ = StepTables::at(pin<std::byte>(StepTables::bytes(limits)), limits);
  page_regions_ = pin_regions(schedule, Extent::kPages);
  slot_regions_ = pin_regions(schedule, Extent::kSlots);
  copies_ = pin<CacheCopy>(int64_t{2} * limits.copies());
  masks_ = pin<uint32_t>(int64_t{limits.masks()} * mask_words(schedule.plan.vocabulary));
  ngram_rows_ = pin<std::byte>(1 + limits.rows * NgramFetcher::row_bytes(schedule.plan));
  header_.masks = masks_;
  header_.ngram_rows = ngram_rows_;
  header_.tokens = pin<int32_t>(limits.outputs);
  header_.logprobs = pin<float>(limits.outputs);
  header_.accepted = pin<int32_t>(limits.sequences);
  header_.drafts = pin<int32_t>(int64_t{limits.sequences} * kMaxDrafts);
  header_.ranks = pin<int32_t>(limits.outputs);
  header_.top = pin<TokenLogprob>(int64_t{limits.outputs} * kMaxTopLogprobs);
}

void Mailbox::post_copies(Gpu& gpu, const Step& step) {
  CacheCopy* slots = std::ranges::copy(step.page_copies, copies_).out;
  CacheCopy* end = std::ranges::copy(step.slot_copies, slots).out;
  copy_cache(gpu, page_regions_, {copies_, slots});
  copy_cache(gpu, slot_regions_, {slots, end});
}

StepUpload Mailbox::post(const Step& step) {
  const StepShape shape = shape_of(step);
  header_.rows = shape.rows();
  header_.outputs = shape.outputs;
  header_.sequences = shape.sequences();
  header_.short_sequences = shape.short_sequences;
  header_.drafting = shape.drafting;
  int chunks = 0;
  for (int index = 0; index < header_.sequences; ++index) {
    const Sequence& sequence = step.sequences[index];
    const int end = sequence.first_row + sequence.rows;
    const int first_chunk = chunks;
    for (int done = 0; done < sequence.rows && index >= shape.short_sequences;) {
      const int stop = next_stop(done, sequence.rows, step.saves_of(sequence));
      const int rows = std::min(kChunkRows, stop - done);
      tables_.chunks[chunks++] = {index, sequence.first_row + done, rows};
      done += rows;
    }
    tables_.sequences[index] = {sequence, 0, chunks - first_chunk};
    for (int i = 0; i < sequence.outputs; ++i) {
      const int output = sequence.first_output + i;
      tables_.outputs[output] = {end - sequence.outputs + i, step.targets[output], 0};
    }
  }
  for (int row = 0; row < header_.rows; ++row) tables_.rows[row].token = step.tokens[row];
  std::ranges::copy(step.pages, tables_.pages);
  std::ranges::copy(step.saves, tables_.saves);
  std::ranges::copy(step.biases, tables_.biases);
  std::ranges::copy(step.masks, masks_);
  reports_likeliest_ = std::ranges::any_of(step.sequences, &Sequence::top_logprobs);
  return {.host = tables_,
          .header = header_,
          .chunks = chunks,
          .pages = static_cast<int>(step.pages.size()),
          .saves = static_cast<int>(step.saves.size()),
          .biases = static_cast<int>(step.biases.size())};
}

void Mailbox::seal(cudaStream_t stream) { check(cudaEventRecord(done_.get(), stream)); }

void Mailbox::await(StepResult& result) const {
  check(cudaEventSynchronize(done_.get()));
  result.resize(header_.outputs, header_.sequences);
  const auto fetch = [](const auto* from, auto& to) { std::copy_n(from, to.size(), to.begin()); };
  fetch(header_.tokens, result.tokens);
  fetch(header_.logprobs, result.logprobs);
  fetch(header_.accepted, result.accepted);
  if (header_.drafting > 0) fetch(header_.drafts, result.drafts);
  if (!reports_likeliest_) return;
  fetch(header_.ranks, result.ranks);
  fetch(header_.top, result.top);
}

}  // namespace strait::cuda
