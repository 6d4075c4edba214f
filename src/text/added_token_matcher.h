#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer_spec.h"

namespace strait {

// Finds added tokens in text, where the text's origin allows them.
class AddedTokenMatcher {
 public:
  struct Match {
    size_t begin, end;
    int32_t id;
  };

  void add(const AddedToken& token);
  // The longest of the leftmost matches in a range of the text.
  std::optional<Match> next(const MarkedText& text, size_t from, size_t until) const;

 private:
  struct Node {
    std::optional<int32_t> id;
    Origin least_trusted = Origin::kTemplate;
  };

  static size_t edge(size_t node, unsigned char byte) { return (node << 8) | byte; }

  // A trie, with the root first.
  std::vector<Node> nodes_{1};
  std::unordered_map<size_t, size_t> children_;
  std::bitset<256> first_bytes_;
};

}  // namespace strait
