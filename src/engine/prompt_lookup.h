#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/request.h"

namespace strait {

// Guesses that a sequence goes on as it did when its latest tokens last came up. It serves one
// sequence after another, and takes constant time for each token.
class PromptLookup final : public DraftSource {
 public:
  // It proposes only where at least so many tokens match, and no more drafts than do.
  explicit PromptLookup(int least_match) : runs_{Run(least_match), Run(3 * least_match)} {}

  void start(int prompt_length);

  // `tokens` only ever grow.
  int propose(std::span<const int32_t> tokens, std::span<int32_t> drafts) override;

 private:
  // The hash of the latest `length` tokens that have been taken in.
  struct Run {
    explicit Run(int length);

    int length;
    uint64_t oldest_weight = 1;
    uint64_t hash = 0;
  };

  int32_t& end_of(const Run& run);

  // The latest match of a short run is often a chance one, so a long run is looked up too.
  std::array<Run, 2> runs_;
  // By hash, where such a run last ended. An entry is only a hint, so none is ever cleared.
  std::vector<int32_t> ends_;
  int hash_bits_ = 0;
  int taken_ = 0;
  int distance_ = 0;  // back to the last match, which is followed for as long as it is the best
};

}  // namespace strait
