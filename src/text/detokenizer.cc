#include "text/detokenizer.h"

#include <string_view>

#include "text/unicode.h"

namespace strait {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

// How many of the first bytes of `text`, which begins with no whole character, could begin one.
size_t partial_length(std::string_view text) {
  // A valid lead byte, or lead and second byte, is completed by one of the two extreme paddings.
  const auto can_complete = [&](size_t length) {
    const std::string start(text.substr(0, length));
    return code_point_at(start + "\x80\x80\x80", 0).value >= 0 ||
           code_point_at(start + "\xBF\xBF\xBF", 0).value >= 0;
  };
  size_t length = 0;
  while (length < text.size() && can_complete(length + 1)) ++length;
  return length;
}

}  // namespace

std::string Detokenizer::push(int32_t id) {
  if (skip_special_ && tokenizer_.is_special(id)) return {};
  held_ += tokenizer_.token_bytes(id);
  std::string text;
  size_t at = 0;
  while (at < held_.size()) {
    if (const CodePoint point = code_point_at(held_, at); point.value >= 0) {
      text.append(held_, at, point.length);
      at += point.length;
      continue;
    }
    const size_t partial = partial_length(std::string_view(held_).substr(at));
    if (at + partial == held_.size()) break;
    text += kReplacement;
    at += partial == 0 ? 1 : partial;
  }
  held_.erase(0, at);
  return text;
}

std::string Detokenizer::finish() {
  return std::string(std::exchange(held_, {}).empty() ? "" : kReplacement);
}

}  // namespace strait
