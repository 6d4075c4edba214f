#include "engine/reply.h"

#include <utility>

namespace strait {

ReplyText Reply::split(std::string text) {
  return splitter_ ? splitter_->push(text) : ReplyText{.answer = std::move(text)};
}

ReplyText Reply::push(const TokenEvent& event) {
  if (event.finish == Finish::kEndToken) return {};
  ReplyText text = split(detokenizer_.push(event.token));
  text.answer = stops_.push(text.answer);
  return text;
}

ReplyText Reply::finish() {
  ReplyText text = split(detokenizer_.finish());
  if (splitter_) {
    const ReplyText held = splitter_->finish();
    text.reasoning += held.reasoning;
    text.answer += held.answer;
  }
  text.answer = stops_.push(text.answer);
  text.answer += stops_.finish();
  return text;
}

}  // namespace strait
