#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "plan/sampling.h"

namespace strait {

inline constexpr int kPageTokens = 64;

// A sequence with at most this many rows in a step is "short": it decodes, or checks drafts.
inline constexpr int kMaxShortRows = 8;

// A long sequence's rows go through the GDN in chunks of at most this many.
inline constexpr int kChunkRows = 64;

// Stand-ins for what the previous step leaves on the device, so that a step can be queued before
// the host has seen that step's result.
inline constexpr int32_t kSlotLength = -1;   // as Sequence::position
inline constexpr int32_t kLastSampled = -1;  // as a sequence's first token

inline constexpr int32_t kNoTarget = -1;

// One sequence's share of a step.
struct Sequence {
  int32_t slot = 0;

  // Of the first row. Position 0 starts afresh, whatever the slot holds. Any other lies between
  // the slot's `folded` and `length`, or anywhere up to `length` in a model without a GDN.
  int32_t position = 0;

  int32_t first_row = 0;
  int32_t rows = 0;

  // The last `drafts` rows are guesses. One is accepted if it and all before it equal the token
  // sampled from the row above. With drafts, every row is an output and the first is no draft; both
  // this step and the sequence's next one must be short.
  int32_t drafts = 0;

  // Step::pages[first_page + p / kPageTokens] holds position p.
  int32_t first_page = 0;

  // A token is sampled from each of the last `outputs` rows.
  int32_t first_output = 0;
  int32_t outputs = 0;

  // If positive, the state after so many rows (no drafts among them) is also left in `save_slot`,
  // which no sequence of the step uses, and from which a sequence can go on.
  int32_t save_after = 0;
  int32_t save_slot = 0;

  Sampling sampling;
};

// What a back end remembers of a slot between steps.
struct SlotProgress {
  int32_t length = 0;      // tokens committed, accepted drafts included
  int32_t folded = 0;      // tokens that the recurrent state has taken in; the rest are pending
  int32_t last_token = 0;  // sampled from the last committed row
};

// A ragged batch. Short sequences come first; rows and outputs follow the sequences' order.
struct Step {
  std::vector<Sequence> sequences;
  std::vector<int32_t> tokens;   // one a row
  std::vector<int32_t> pages;    // the sequences' page tables, one after another
  std::vector<int32_t> targets;  // one an output: the token to score instead of sampling one
};

struct StepResult {
  std::vector<int32_t> tokens;    // one an output
  std::vector<float> logprobs;    // of those tokens, before penalties, temperature and filters
  std::vector<int32_t> accepted;  // drafts, one count a sequence
};

// The largest step that a back end must take, and the cache that it keeps.
struct Limits {
  int rows = 1;
  int sequences = 1;
  int outputs = 1;
  int drafts = 0;   // of one sequence; below kMaxShortRows
  int context = 1;  // tokens of one sequence
  int pages = 1;
  int slots = 1;
};

// The sizes of a step, which decide its kernels and its traffic.
struct StepShape {
  int short_sequences = 0;
  int short_rows = 0;
  int long_sequences = 0;
  int long_rows = 0;
  int outputs = 0;
  int context = 0;  // tokens that a sequence has cached beforehand, on average; only for the ledger

  int rows() const { return short_rows + long_rows; }
  int sequences() const { return short_sequences + long_sequences; }
};

// A GPU cuts each short row's context into at most this many splits, so that few rows fill it.
inline constexpr int kSplitsOfAStep = 256;
constexpr int context_splits(int short_rows) {
  return std::clamp(kSplitsOfAStep / std::max(short_rows, 1), 2, 128);
}

StepShape shape_of(const Step& step);

// Throws unless the step keeps the rules above and the limits.
void check_step(const Step& step, const Limits& limits, int vocabulary);

}  // namespace strait
