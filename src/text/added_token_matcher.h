#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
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
    std::string next_bytes;  // beside `children`
    std::vector<size_t> children;
  };

  // A trie, with the root first.
  std::vector<Node> nodes_{1};
  std::bitset<256> first_bytes_;
};

}  // namespace strait
