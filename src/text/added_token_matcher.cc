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
    const auto [child, is_new] = children_.try_emplace(edge(node, byte), nodes_.size());
    if (is_new) nodes_.emplace_back();
    node = child->second;
  }
  nodes_[node] = {token.id, least_trusted_origin(token)};
  first_bytes_.set(static_cast<unsigned char>(token.text.front()));
}

std::optional<AddedTokenMatcher::Match> AddedTokenMatcher::next(const MarkedText& text, size_t from,
                                                                size_t until) const {
  if (children_.empty()) return std::nullopt;
  const std::string_view bytes = std::string_view(text.str()).substr(0, until);
  for (size_t begin = from; begin < bytes.size(); ++begin) {
    if (!first_bytes_[static_cast<unsigned char>(bytes[begin])]) continue;
    std::optional<Match> longest;
    for (size_t end = begin, node = 0; end < bytes.size();) {
      const auto child = children_.find(edge(node, bytes[end++]));
      if (child == children_.end()) break;
      node = child->second;
      const auto& [id, least_trusted] = nodes_[node];
      if (id && text.origin(begin, end - begin) <= least_trusted) longest = Match{begin, end, *id};
    }
    if (longest) return longest;
  }
  return std::nullopt;
}

}  // namespace strait
