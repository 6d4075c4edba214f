#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "base/token_filter.h"
#include "plan/sampling.h"

namespace strait {

inline constexpr int kPageTokens = 64;

// A sequence with at most this many rows in a step is "short": it decodes, or checks drafts.
inline constexpr int kMaxShortRows = 8;
inline constexpr int kMaxDrafts = kMaxShortRows - 1;

// The most rows of a slot that its recurrent state has yet to take in.
inline constexpr int kPendingRows = kMaxShortRows;

// A long sequence's rows go through the GDN in chunks of at most this many.
inline constexpr int kChunkRows = 64;

// Stand-ins for what the previous step leaves on the device, so that a step can be queued before
// the host has seen that step's result.
inline constexpr int32_t kSlotLength = -1;   // as Sequence::position
inline constexpr int32_t kLastSampled = -1;  // as a sequence's first token
constexpr int32_t proposed_draft(int index) { return kLastSampled - 1 - index; }  // as that draft

inline constexpr int32_t kNoTarget = -1;
inline constexpr int32_t kNoRow = -1;
inline constexpr int32_t kNoSlot = -1;

// Of one sequence in one step.
inline constexpr int kMaxSaves = 8;
inline constexpr int kMaxBiases = 2048;

// The state after so many of a sequence's rows (no drafts among them) is also left in `slot`, which
// nothing else in the step uses, and from which a sequence can go on.
struct Save {
  int32_t after = 0;
  int32_t slot = 0;
};

STRAIT_PORTABLE constexpr int32_t slot_saved_after(std::span<const Save> saves, int rows) {
  for (const Save& save : saves) {
    if (save.after == rows) return save.slot;
  }
  return kNoSlot;
}

// Of a whole page or a whole slot, in every layer.
struct CacheCopy {
  int32_t from = 0;
  int32_t to = 0;
};

// One sequence's share of a step.
struct Sequence {
  int32_t slot = 0;

  // Of the first row. Position 0 starts afresh, whatever the slot holds. Any other lies between
  // the slot's `folded` and `length`, or anywhere, given the pages, in a model without a GDN.
  int32_t position = 0;

  int32_t first_row = 0;
  int32_t rows = 0;

  // The last `drafts` rows are guesses. One is accepted if it and all before it equal the token
  // sampled from the row above. With drafts, every row is an output and the first is no draft, and
  // the sequence is short.
  int32_t drafts = 0;

  // Step::pages[first_page + p / kPageTokens] holds position p.
  int32_t first_page = 0;

  // A token is sampled from each of the last `outputs` rows.
  int32_t first_output = 0;
  int32_t outputs = 0;

  // Its run of Step::saves, by rising `after`.
  int32_t first_save = 0;
  int32_t saves = 0;

  // Its run of Step::biases, with at most one for a token. They apply to all its outputs.
  int32_t first_bias = 0;
  int32_t biases = 0;

  // Its run of Step::masks, counted in masks: one for each of its last `masks` outputs.
  int32_t first_mask = 0;
  int32_t masks = 0;

  // If positive, each output also reports its token's rank and so many of the likeliest tokens.
  int32_t top_logprobs = 0;

  Sampling sampling;

  // A draft that is one of these is never accepted. A reply then ends on a step's last token, and
  // the step that was queued ahead leaves a state that the next turn can go on from.
  std::array<int32_t, 3> end_tokens{-1, -1, -1};

  // The token after its last row, which a draft head needs if that row is no output.
  int32_t next_token = 0;

  // Its row in the step's draft passes, if it takes part. It then has an output, and pages for
  // the positions of those passes: one each, from its last accepted row on.
  int32_t draft_row = kNoRow;

  // Below, token(i) is that of its row i, and sampled(i) the token that came of that row.

  template <class Token, class Sampled>
  STRAIT_PORTABLE int accepted_drafts(Token token, Sampled sampled) const {
    const int committed = rows - drafts;
    for (int row = committed; row < rows; ++row) {
      const int32_t draft = token(row);
      bool stands = draft == sampled(row - 1);
      for (const int32_t end : end_tokens) stands &= draft != end;
      if (!stands) return row - committed;
    }
    return drafts;
  }

  template <class Token, class Sampled>
  STRAIT_PORTABLE int32_t token_after(int row, Token token, Sampled sampled) const {
    if (row >= rows - outputs) return sampled(row);
    return row + 1 < rows ? token(row + 1) : next_token;
  }

  // The step's output for one of its last `outputs` rows.
  STRAIT_PORTABLE int output_of(int row) const { return first_output + row - (rows - outputs); }

  // Its share of the first draft pass, once its slot has `length` tokens. It keeps no mask, since
  // each holds for one position.
  STRAIT_PORTABLE Sequence in_draft_pass(int length) const {
    Sequence pass = *this;
    pass.position = length - 1;
    pass.first_row = pass.first_output = draft_row;
    pass.rows = pass.outputs = 1;
    pass.drafts = pass.saves = pass.masks = pass.top_logprobs = 0;
    return pass;
  }

  // The mask of one of the step's outputs, or a negative number if it has none.
  STRAIT_PORTABLE int mask_of(int output) const {
    const int index = output - (first_output + outputs - masks);
    return index < 0 ? index : first_mask + index;
  }
};

// What a back end remembers of a slot between steps.
struct SlotProgress {
  int32_t length = 0;      // tokens committed, accepted drafts included
  int32_t folded = 0;      // tokens that the recurrent state has taken in; the rest are pending
  int32_t last_token = 0;  // sampled from the last committed row
  std::array<int32_t, kMaxDrafts> drafts{};  // proposed to follow that one

  // At a position from `length` on.
  STRAIT_PORTABLE int32_t token_at(int position) const {
    return position == length ? last_token : drafts[position - length - 1];
  }

  // A step's token, which may be a stand-in.
  STRAIT_PORTABLE int32_t resolve(int32_t token) const {
    return token >= 0 ? token : token_at(length + kLastSampled - token);
  }
};

// A ragged batch. Short sequences come first; rows and outputs follow the sequences' order.
struct Step {
  std::vector<Sequence> sequences;
  std::vector<int32_t> tokens;   // one a row
  std::vector<int32_t> pages;    // the sequences' page tables, one after another
  std::vector<int32_t> targets;  // one an output: the token to score instead of sampling one
  std::vector<Save> saves;
  std::vector<TokenBias> biases;
  std::vector<uint32_t> masks;  // mask_words() each

  // Made before any row runs, and after the step before. No target is named twice in its list.
  std::vector<CacheCopy> page_copies;
  std::vector<CacheCopy> slot_copies;

  // How often the draft head runs after the tokens are sampled. Each pass proposes one more draft.
  int32_t draft_passes = 0;
  bool drafts_rare_tokens = false;  // see op::Propose

  std::span<const Save> saves_of(const Sequence& sequence) const {
    return std::span(saves).subspan(sequence.first_save, sequence.saves);
  }
  std::span<const TokenBias> biases_of(const Sequence& sequence) const {
    return std::span(biases).subspan(sequence.first_bias, sequence.biases);
  }
};

struct StepResult {
  std::vector<int32_t> tokens;    // one an output
  std::vector<float> logprobs;    // of those tokens, from the logits as the model gives them
  std::vector<int32_t> accepted;  // drafts, one count a sequence
  std::vector<int32_t> drafts;  // kMaxDrafts for each Sequence::draft_row; one is set by each pass

  // These have room for every output, and are set only where Sequence::top_logprobs asks.
  std::vector<int32_t> ranks;     // one more than the number of likelier tokens
  std::vector<TokenLogprob> top;  // kMaxTopLogprobs an output; the lower id first among equals

  std::span<const TokenLogprob> top_of(int output, int count) const {
    return std::span(top).subspan(output * kMaxTopLogprobs, count);
  }

  std::span<const int32_t> drafts_of(int draft_row, int passes) const {
    return std::span(drafts).subspan(draft_row * kMaxDrafts, passes);
  }

  // Allocates only to pass its largest size so far.
  void resize(int outputs, int sequences);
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

  int masks() const { return std::min(sequences * (1 + drafts), outputs); }
  int copies() const { return 2 * sequences; }  // of pages, and as many of slots
};

// The sizes of a step, which decide its kernels and its traffic.
struct StepShape {
  int short_sequences = 0;
  int short_rows = 0;
  int long_sequences = 0;
  int long_rows = 0;
  int outputs = 0;
  int context = 0;  // tokens that a sequence has cached beforehand, on average; only for the ledger
  int drafting = 0;  // sequences in the draft passes
  int draft_passes = 0;
  bool drafts_rare_tokens = false;

  int rows() const { return short_rows + long_rows; }
  int sequences() const { return short_sequences + long_sequences; }

  // A draft pass is a step of its own, in which every sequence decodes.
  StepShape of_draft_pass() const {
    return {drafting, drafting, 0, 0, drafting, context, 0, 0, drafts_rare_tokens};
  }
};

// A GPU cuts the contexts of few rows into splits. All their rows together are at most so many.
inline constexpr int kSplitRowsOfAStep = 1056;

StepShape shape_of(const Step& step);

// Throws unless the step keeps the rules above and the limits.
void check_step(const Step& step, const Limits& limits, int vocabulary, int most_draft_passes = 0);

}  // namespace strait
