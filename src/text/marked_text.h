#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace strait {

inline constexpr size_t kNpos = std::string_view::npos;

// Who wrote a byte of a prompt, from most to least trusted. It decides which of the tokenizer's
// added tokens the byte may be part of.
enum class Origin : char {
  kTemplate,   // any token
  kAssistant,  // the text and reasoning of the model's earlier replies: no special token
  kUser,       // all else that a caller sends: no special token, and no tag such as <think> either
};

// UTF-8 text that remembers the origin of each byte while a template cuts and joins it.
class MarkedText {
 public:
  MarkedText() = default;
  explicit MarkedText(std::string text, Origin origin = Origin::kTemplate);

  const std::string& str() const { return text_; }
  size_t size() const { return text_.size(); }

  // The least trusted origin in a range of bytes.
  Origin origin(size_t begin = 0, size_t count = std::string::npos) const;
  MarkedText substr(size_t begin, size_t count = std::string::npos) const;

  // As std::string's, but a match must be trusted at least as `least_trusted` is, and not be empty.
  size_t find(std::string_view needle, Origin least_trusted, size_t from = 0) const;
  // The last match that begins before `end`.
  size_t rfind(std::string_view needle, Origin least_trusted, size_t end = std::string::npos) const;
  // Where the last stretch of text that is not the template's begins, or 0.
  size_t start_of_last_insert() const;

  void reserve(size_t bytes);
  void append(std::string_view text, Origin origin = Origin::kTemplate);
  void append(const MarkedText& other, size_t begin = 0, size_t count = std::string::npos);

 private:
  std::string text_;
  std::string origins_;  // one Origin for each byte of text_
};

}  // namespace strait
