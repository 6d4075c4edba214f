#include "backend/cuda/mailbox.h"

#include <algorithm>

namespace strait::cuda {

Mailbox::Mailbox(const Limits& limits)
    : memory_(allocate_pinned(StepTables::bytes(limits) +
                              (int64_t{2} * limits.outputs + limits.sequences) * 4)),
      tables_(StepTables::at(memory_.get(), limits)),
      done_(make_event(cudaEventDisableTiming)) {
  header_.tokens = reinterpret_cast<int32_t*>(memory_.get() + StepTables::bytes(limits));
  header_.accepted = header_.tokens + limits.outputs;
  header_.logprobs = reinterpret_cast<float*>(header_.accepted + limits.sequences);
}

StepUpload Mailbox::post(const Step& step) {
  const StepShape shape = shape_of(step);
  header_.rows = shape.rows();
  header_.outputs = shape.outputs;
  header_.sequences = shape.sequences();
  header_.short_sequences = shape.short_sequences;
  int chunks = 0;
  for (int index = 0; index < header_.sequences; ++index) {
    const Sequence& sequence = step.sequences[index];
    const int end = sequence.first_row + sequence.rows;
    const int first_chunk = chunks;
    for (int row = sequence.first_row; row < end && index >= shape.short_sequences;) {
      const int next = chunk_end(row, sequence.first_row + sequence.save_after, end);
      tables_.chunks[chunks++] = {index, row, next - row};
      row = next;
    }
    tables_.sequences[index] = {sequence, 0, chunks - first_chunk};
    for (int i = 0; i < sequence.outputs; ++i) {
      const int output = sequence.first_output + i;
      tables_.outputs[output] = {end - sequence.outputs + i, step.targets[output], 0};
    }
  }
  for (int row = 0; row < header_.rows; ++row) tables_.rows[row].token = step.tokens[row];
  std::ranges::copy(step.pages, tables_.pages);
  return {.host = tables_,
          .header = header_,
          .chunks = chunks,
          .pages = static_cast<int>(step.pages.size())};
}

void Mailbox::seal(cudaStream_t stream) { check(cudaEventRecord(done_.get(), stream)); }

void Mailbox::await(StepResult& result) const {
  check(cudaEventSynchronize(done_.get()));
  result.tokens.assign(header_.tokens, header_.tokens + header_.outputs);
  result.logprobs.assign(header_.logprobs, header_.logprobs + header_.outputs);
  result.accepted.assign(header_.accepted, header_.accepted + header_.sequences);
}

}  // namespace strait::cuda
