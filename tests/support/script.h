#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "plan/step.h"

namespace strait {

// What a slot's sequence does in a step.
struct Turn {
  int slot = 0;
  int rows = 1;
  int outputs = 1;  // with drafts, every row is one
  int drafts = 0;
  bool restart = false;  // from position 0, on other pages
  bool follow = false;   // by way of kSlotLength and kLastSampled
  std::vector<Save> saves;
  std::vector<int32_t> tokens;   // of the first rows; the others' are random
  std::vector<int32_t> targets;  // of the first outputs
  Sampling sampling;
  std::vector<TokenBias> biases;
  std::vector<std::vector<int32_t>> allowed;  // by the masks of the last outputs
  int top_logprobs = 0;
  int32_t end_token = -1;
  int draft_passes = 0;  // the step runs the most that any turn asks for
  bool drafts_rare_tokens = false;
};

// Writes valid steps, keeping each slot's length and its pages, which it hands out shuffled.
class Script {
 public:
  Script(const Limits& limits, int vocabulary);

  Step write(const std::vector<Turn>& turns);

  // Must follow each step that has drafts.
  void accept(const Step& step, const std::vector<int32_t>& accepted);

  // Ends the sequence in `slot`, so that the one saved from it can go on in its pages.
  void hand_over(int slot, int save_slot);

  // Makes `slot` a copy of `saved`, whose tokens are in the pages of `owner`. It shares the whole
  // ones and copies the last, as the next step opens. The owner must not restart afterwards.
  void fork(int owner, int saved, int slot);

  // Takes back accepted drafts.
  void rewind(int slot, int tokens) { slots_[slot].length -= tokens; }

  int length(int slot) const { return slots_[slot].length; }

  // From `low` to `high`, both included.
  int pick(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }

 private:
  struct Slot {
    int length = 0;
    std::vector<int32_t> pages;
    int borrowed = 0;  // the first pages are another slot's
  };

  int32_t take_page();
  void release(int slot);
  void append(Step& step, Turn turn);

  int vocabulary_;
  std::mt19937 random_;
  std::vector<Slot> slots_;
  std::vector<int32_t> free_pages_;
  Step next_;  // with the copies that forks have asked for
};

}  // namespace strait
