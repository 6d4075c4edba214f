#include "text/chat/fork_points.h"

#include <algorithm>

#include "text/jinja/strings.h"
#include "text/reasoning_splitter.h"

namespace strait {
namespace {

// Punctuation shares a token with the newlines after it, which only some prompts have.
size_t end_of_tool_block(std::string_view system_turn, const PromptShape& shape) {
  if (system_turn.ends_with(shape.turn_end)) system_turn.remove_suffix(shape.turn_end.size());
  std::string_view block = jinja::strip(system_turn, jinja::Ends::kRight);
  const std::string_view system_text = jinja::strip(shape.system_text, jinja::Ends::kBoth);
  // Otherwise the tools come last, and their block ends with the turn.
  if (!block.ends_with(system_text)) return 0;
  block.remove_suffix(system_text.size());
  return jinja::strip(block, jinja::Ends::kRight, " \n>.:").size();
}

// The end of the assistant header that is `count` from the prompt's end, or 0.
size_t end_of_reply_header(const MarkedText& prompt, std::string_view header, size_t count) {
  size_t at = kNpos;
  for (; count > 0; --count) {
    at = prompt.rfind(header, Origin::kTemplate, at);
    if (at == kNpos) break;
  }
  return at == kNpos ? 0 : at + header.size();
}

}  // namespace

std::vector<size_t> find_fork_offsets(const MarkedText& prompt, const PromptShape& shape) {
  const std::string_view text = prompt.str();
  std::vector<size_t> offsets;

  // A new chat with the same tools, and perhaps the same system text.
  const size_t first_turn = prompt.find(shape.user_header, Origin::kTemplate);
  if (first_turn != kNpos) {
    offsets.push_back(first_turn);
    if (shape.offers_tools) offsets.push_back(end_of_tool_block(text.substr(0, first_turn), shape));
  }
  // An edit of the last message, unless the point above already serves it.
  const size_t last_text = prompt.start_of_last_insert();
  if (first_turn == kNpos || last_text > first_turn + shape.user_header.size()) {
    offsets.push_back(last_text);
  }
  // A new query.
  if (shape.drops_reasoning) {
    offsets.push_back(end_of_reply_header(prompt, shape.assistant_header, shape.replies_to_query));
  }

  const size_t last_header = prompt.rfind(shape.assistant_header, Origin::kTemplate);
  const bool asks_for_reply = last_header != kNpos && last_header >= last_text;
  const bool ends_in_block = asks_for_reply && text.find(kThinkOpen, last_header) != kNpos;
  if (!ends_in_block || !shape.drops_reasoning || shape.in_tool_loop) {
    // The reply comes back without its reasoning: the newline then joins the next in one token.
    if (ends_in_block && text.ends_with("<think>\n")) offsets.push_back(text.size() - 1);
    // It comes back changed in some other way.
    offsets.push_back(text.size());
  }
  // The same prompt again must compute at least one token, so it needs a point before the end.
  const auto is_in_reply_opening = [&](size_t at) { return at > last_header && at < text.size(); };
  if (asks_for_reply && std::ranges::none_of(offsets, is_in_reply_opening)) {
    offsets.push_back(last_header);
  }
  std::ranges::sort(offsets);
  return offsets;
}

}  // namespace strait
