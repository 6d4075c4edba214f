#include "engine/prompt_lookup.h"

#include <algorithm>
#include <bit>

namespace strait {
namespace {

constexpr uint64_t kMultiplier = 0x9E3779B97F4A7C15;
constexpr int kUsualReply = 4096;
constexpr int kMostHashBits = 19;

// How many tokens, up to `most`, are the same at the end and so far back from it.
int match_length(std::span<const int32_t> tokens, int distance, int most) {
  const auto size = static_cast<int>(tokens.size());
  if (distance <= 0) return 0;
  int length = 0;
  while (length < std::min(most, size - distance) &&
         tokens[size - 1 - length] == tokens[size - 1 - length - distance]) {
    ++length;
  }
  return length;
}

}  // namespace

PromptLookup::Run::Run(int length) : length(length) {
  for (int i = 0; i < length; ++i) oldest_weight *= kMultiplier;
}

void PromptLookup::start(int prompt_length) {
  hash_bits_ = std::min<int>(std::bit_width(2U * (prompt_length + kUsualReply)), kMostHashBits);
  ends_.resize(std::max(ends_.size(), size_t{1} << hash_bits_));
  taken_ = distance_ = 0;
  for (Run& run : runs_) run.hash = 0;
}

int32_t& PromptLookup::end_of(const Run& run) {
  return ends_[(run.hash + run.length) * kMultiplier >> (64 - hash_bits_)];
}

int PromptLookup::propose(std::span<const int32_t> tokens, std::span<int32_t> drafts) {
  const auto size = static_cast<int>(tokens.size());
  for (; taken_ < size; ++taken_) {
    for (Run& run : runs_) {
      end_of(run) = taken_;
      const int32_t dropped = taken_ >= run.length ? tokens[taken_ - run.length] : 0;
      run.hash = run.hash * kMultiplier + tokens[taken_] - dropped * run.oldest_weight;
    }
  }

  const int enough = std::max(2 * runs_.back().length, static_cast<int>(drafts.size()));
  int longest = match_length(tokens, distance_, enough);
  for (const Run& run : runs_) {
    const int distance = size - end_of(run);
    const int length = match_length(tokens, distance, enough);
    if (length < run.length || length <= longest) continue;
    longest = length;
    distance_ = distance;
  }
  if (longest < runs_.front().length) return 0;

  const int count = std::min(longest, static_cast<int>(drafts.size()));
  for (int i = 0; i < count; ++i) drafts[i] = tokens[size - distance_ + i % distance_];
  return count;
}

}  // namespace strait
