#pragma once

#include <cstdint>

#include "plan/step.h"

namespace strait {

// The row after a chunk that starts at `row`. A chunk ends wherever the state is to be saved.
STRAIT_PORTABLE constexpr int chunk_end(int row, int save_row, int end_row) {
  return std::min(row + kChunkRows, row < save_row ? save_row : end_row);
}

// A step as the GPU's kernels see it. Graphs hold only these addresses, so one graph serves every
// step of its bucket.
struct StepTables {
  struct Header {
    int32_t rows;
    int32_t outputs;
    int32_t sequences;
    int32_t short_sequences;
    // Where the results go, in the host's memory.
    int32_t* tokens;
    float* logprobs;
    int32_t* accepted;
  };

  // With no stand-ins left.
  struct Member : Sequence {
    int32_t folded;
    int32_t chunks;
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

  static int64_t bytes(const Limits& limits) {
    return StepTables{}.for_each_table(limits, [](auto*, int64_t) {});
  }

  // Lays the tables out over bytes() of memory.
  static StepTables at(std::byte* memory, const Limits& limits) {
    StepTables tables;
    tables.for_each_table(limits, [memory]<class T>(T*& table, int64_t offset) {
      table = reinterpret_cast<T*>(memory + offset);
    });
    return tables;
  }

 private:
  template <class Visit>
  int64_t for_each_table(const Limits& limits, Visit visit) {
    int64_t size = 0;
    const auto add = [&](auto*& table, int64_t count) {
      visit(table, size);
      size += round_up<int64_t>(count * static_cast<int64_t>(sizeof(*table)), 16);
    };
    add(header, 1);
    add(sequences, limits.sequences);
    add(rows, limits.rows);
    add(outputs, limits.outputs);
    add(chunks, limits.rows / kChunkRows + int64_t{2} * limits.sequences);
    add(pages, int64_t{limits.sequences} * ceil_div(limits.context, kPageTokens));
    return size;
  }
};

}  // namespace strait
