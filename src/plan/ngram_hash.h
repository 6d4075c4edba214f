#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace strait {

// Which rows of an n-gram table a token gets: one for each head. The heads are shared out evenly
// among the orders from 2 to order(), and each has its own run of the table.
struct NgramHash {
  std::vector<int64_t> multipliers;  // for the token itself, the one before it, and so on
  std::vector<int64_t> head_sizes;
  std::vector<int64_t> head_offsets;
  int32_t end_token = 0;  // stands in for whatever lies before itself, or before the sequence

  int order() const { return static_cast<int>(multipliers.size()); }
  int heads() const { return static_cast<int>(head_sizes.size()); }

  // token_at(p) is the sequence's token at a position up to `position`.
  template <class TokenAt>
  void find_rows(int position, TokenAt token_at, std::span<int64_t> rows) const {
    const int heads_of_an_order = heads() / (order() - 1);
    uint64_t hash = static_cast<uint64_t>(multipliers[0]) * token_at(position);
    bool ended = false;
    for (int back = 1, head = 0; back < order(); ++back) {
      ended = ended || back > position || token_at(position - back) == end_token;
      const uint64_t token = ended ? end_token : token_at(position - back);
      hash ^= static_cast<uint64_t>(multipliers[back]) * token;
      for (; head < back * heads_of_an_order; ++head) {
        rows[head] = head_offsets[head] + static_cast<int64_t>(hash % head_sizes[head]);
      }
    }
  }
};

}  // namespace strait
