#include "text/added_token_matcher.h"

#include <string_view>

namespace strait {
namespace {

Origin least_trusted_origin(const AddedToken& token) {
  if (token.special) return Origin::kTemplate;
  // Qwen leaves <think> and <tool_call> unmarked. Other added tokens are words or runs of spaces.
  const bool is_tag = token.text.starts_with('<') && token.text.ends_with('>');
  return is_tag ? Origin::kAssistant : Origin::kUser;
}

}  // namespace

void AddedTokenMatcher::add(const AddedToken& token) {
  if (token.text.empty()) return;
  size_t node = 0;
  for (const char byte : token.text) {
    if (nodes_[node].next_bytes.find(byte) == std::string::npos) {
      nodes_[node].next_bytes += byte;
      nodes_[node].children.push_back(nodes_.size());
      nodes_.emplace_back();
    }
    node = nodes_[node].children[nodes_[node].next_bytes.find(byte)];
  }
  nodes_[node].id = token.id;
  nodes_[node].least_trusted = least_trusted_origin(token);
  first_bytes_.set(static_cast<unsigned char>(token.text.front()));
}

std::optional<AddedTokenMatcher::Match> AddedTokenMatcher::next(const MarkedText& text, size_t from,
                                                                size_t until) const {
  const std::string& starts = nodes_.front().next_bytes;
  if (starts.empty()) return std::nullopt;
  const std::string_view bytes = std::string_view(text.str()).substr(0, until);
  for (size_t begin = from; begin < bytes.size(); ++begin) {
    // Usually every token begins with '<', which can be searched for many bytes at a time.
    if (starts.size() == 1) begin = bytes.find(starts[0], begin);
    if (begin == std::string::npos) break;
    if (!first_bytes_[static_cast<unsigned char>(bytes[begin])]) continue;
    std::optional<Match> longest;
    const Node* node = &nodes_.front();
    for (size_t end = begin; end < bytes.size();) {
      const size_t next = node->next_bytes.find(bytes[end++]);
      if (next == std::string::npos) break;
      node = &nodes_[node->children[next]];
      if (node->id && text.origin(begin, end - begin) <= node->least_trusted) {
        longest = Match{begin, end, *node->id};
      }
    }
    if (longest) return longest;
  }
  return std::nullopt;
}

}  // namespace strait
