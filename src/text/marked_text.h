#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace strait {

// Who wrote a byte of a prompt, from most to least trusted. It decides which of the tokenizer's
// added tokens the byte may be part of.
enum class Origin : char {
  kTemplate,  // any token
  kMessage,   // system and assistant messages, tools, variables: no special token
  kUser,      // user and tool messages: no special token, and no tag such as <think> either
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

  void append(std::string_view text, Origin origin = Origin::kTemplate);
  void append(const MarkedText& other, size_t begin = 0, size_t count = std::string::npos);

 private:
  std::string text_;
  std::string origins_;  // one Origin for each byte of text_
};

}  // namespace strait
