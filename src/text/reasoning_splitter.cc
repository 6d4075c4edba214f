#include "text/reasoning_splitter.h"

#include <algorithm>
#include <utility>

namespace strait {
namespace {

size_t leading(std::string_view text, std::string_view characters) {
  return std::min(text.find_first_not_of(characters), text.size());
}

}  // namespace

// Holds the start of the reply until it shows whether it opens a block, then returns its text.
std::string ReasoningSplitter::decide(std::string_view text) {
  const size_t spaces = opening_.empty() ? leading(text, " \t\r\n") : 0;
  padding_ += text.substr(0, spaces);
  opening_ += text.substr(spaces);
  if (opening_.starts_with(kThinkOpen)) {
    state_ = State::kBeforeReasoning;
    padding_.clear();
    return std::exchange(opening_, {}).substr(kThinkOpen.size());
  }
  if (kThinkOpen.starts_with(opening_)) return {};
  state_ = State::kAnswer;
  return std::exchange(padding_, {}) + std::exchange(opening_, {});
}

std::string ReasoningSplitter::hold_trailing_newlines(std::string_view text) {
  const size_t end = text.find_last_not_of('\n') + 1;  // 0 if there is nothing else
  std::string released;
  if (end > 0) released = std::exchange(padding_, {}).append(text.substr(0, end));
  padding_ += text.substr(end);
  return released;
}

ReplyText ReasoningSplitter::push(std::string_view text) {
  ReplyText reply;
  std::string rest = state_ == State::kUndecided ? decide(text) : std::string(text);
  if (state_ == State::kBeforeReasoning) {
    rest.erase(0, leading(rest, "\n"));
    if (!rest.empty()) state_ = State::kReasoning;
  }
  if (state_ == State::kReasoning) {
    reply.reasoning = hold_trailing_newlines(close_.push(rest));
    if (!close_.stopped()) return reply;
    padding_.clear();
    rest = close_.rest();
    state_ = State::kBeforeAnswer;
  }
  if (state_ == State::kBeforeAnswer) {
    const size_t dropped = std::min(leading(rest, "\n"), newlines_to_drop_);
    newlines_to_drop_ -= dropped;
    rest.erase(0, dropped);
    if (!rest.empty()) state_ = State::kAnswer;
  }
  reply.answer = std::move(rest);
  return reply;
}

ReplyText ReasoningSplitter::finish() {
  if (state_ == State::kReasoning) return {.reasoning = hold_trailing_newlines(close_.finish())};
  return {.answer = std::exchange(padding_, {}) + std::exchange(opening_, {})};
}

}  // namespace strait
