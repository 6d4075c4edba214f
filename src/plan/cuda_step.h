#pragma once

#include <cstdint>

#include "plan/step.h"

namespace strait {

// Where chunks must end next, with `done` of a sequence's `rows` behind: at a save, or at its end.
STRAIT_PORTABLE constexpr int next_stop(int done, int rows, std::span<const Save> saves) {
  for (const Save& save : saves) {
    if (save.after > done) return save.after;
  }
  return rows;
}

// A step as the GPU's kernels see it. Graphs hold only these addresses, so one graph serves every
// step of its bucket.
struct StepTables {
  struct Header {
    int32_t rows;
    int32_t outputs;
    int32_t sequences;
    int32_t short_sequences;
    int32_t drafting;  // sequences in the draft passes
    // In the host's memory: what is read only once, and where the results go.
    const uint32_t* masks;
    const std::byte* ngram_rows;  // the result of each EmbedNgrams, one after another
    int32_t* tokens;
    float* logprobs;
    int32_t* accepted;
    int32_t* drafts;
    int32_t* ranks;
    TokenLogprob* top;
  };

  // With no stand-ins left.
  struct Member : Sequence {
    int32_t folded;
    int32_t chunks;

    // The state is written only when the step's rows do not fit behind the pending ones.
    STRAIT_PORTABLE int32_t folded_afterwards() const {
      const bool fits = position > 0 && position - folded + rows <= kPendingRows;
      return fits ? folded : position + rows - drafts;
    }
  };

  struct Row {
    int32_t token;
    int32_t position;
    int32_t page;  // negative in a row that only fills a bucket
    int32_t sequence;
  };

  struct Output {
    int32_t row;
    int32_t target;
    int32_t token;
  };

  // Rows of a long sequence.
  struct Chunk {
    int32_t sequence;
    int32_t first_row;
    int32_t rows;
  };

  Header* header = nullptr;
  Member* sequences = nullptr;
  Row* rows = nullptr;
  Output* outputs = nullptr;
  Chunk* chunks = nullptr;
  int32_t* pages = nullptr;
  Save* saves = nullptr;
  TokenBias* biases = nullptr;

  STRAIT_PORTABLE std::span<const Save> saves_of(const Sequence& sequence) const {
    return {saves + sequence.first_save, static_cast<size_t>(sequence.saves)};
  }

  static int64_t bytes(const Limits& limits) {
    return StepTables{}.for_each_table(limits, false, [](auto*, int64_t) {});
  }

  // Lays the tables out over bytes() of memory. Draft passes have a header, sequences, rows and
  // outputs of their own, which the device writes.
  static StepTables at(std::byte* memory, const Limits& limits, bool of_draft_pass = false) {
    StepTables tables;
    tables.for_each_table(limits, of_draft_pass, [memory]<class T>(T*& table, int64_t offset) {
      table = reinterpret_cast<T*>(memory + offset);
    });
    return tables;
  }

 private:
  template <class Visit>
  int64_t for_each_table(const Limits& limits, bool of_draft_pass, Visit visit) {
    int64_t size = 0;
    const auto add = [&](auto*& table, int64_t count, bool used = true) {
      if (used) visit(table, size);
      size += round_up<int64_t>(count * static_cast<int64_t>(sizeof(*table)), 16);
    };
    for (const bool pass : {false, true}) {
      add(header, 1, pass == of_draft_pass);
      add(sequences, limits.sequences, pass == of_draft_pass);
      add(rows, pass ? limits.sequences : limits.rows, pass == of_draft_pass);
      add(outputs, pass ? limits.sequences : limits.outputs, pass == of_draft_pass);
    }
    add(chunks, limits.rows / kChunkRows + int64_t{1 + kMaxSaves} * limits.sequences);
    add(pages, int64_t{limits.sequences} * ceil_div(limits.context, kPageTokens));
    add(saves, int64_t{limits.sequences} * kMaxSaves);
    add(biases, int64_t{limits.sequences} * kMaxBiases);
    return size;
  }
};

}  // namespace strait
