#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace strait {

inline constexpr std::string_view kJsonSpaces = " \t\r\n";
inline bool is_json_space(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

// Appends `text` as it would stand between a JSON string's quotes.
void append_json_escaped(std::string_view text, std::string& out);

// A word is a number, true, false or null.
bool is_word_character(char c);
// The JSON for a word, which may be spelled as in Python. Empty if it is none.
std::string_view json_word(std::string_view word);

// Rewrites one object or array as JSON while it arrives. It also reads Python's quotes and words,
// trailing commas, and stray backslashes and line breaks in strings.
class JsonStream {
 public:
  // The first byte is a bracket. False if `c` cannot come next, which ends the stream.
  bool push(char c, std::string& out);
  // Appends whatever makes the output so far valid JSON.
  void close(std::string& out);

  bool done() const { return expected_ == Expected::kSeparator && closers_.empty(); }
  // Whether the input so far is anything but strict JSON.
  bool repaired() const { return repaired_; }

 private:
  enum class Expected : uint8_t { kValue, kFirstItem, kLaterItem, kColon, kSeparator };

  bool begin_item(char c, std::string& out);
  bool begin_value(char c, std::string& out);
  bool end_container(char c, std::string& out);
  void begin_string(char quote, Expected next, std::string& out);
  void push_in_string(char c, std::string& out);
  void push_in_escape(char c, std::string& out);
  void end_unicode_escape(std::string& out);
  void drop_lone_surrogate(std::string& out);

  Expected expected_ = Expected::kValue;
  std::string closers_;  // a bracket for each open container
  char quote_ = 0;       // of the open string
  // Held until they are known to be valid.
  std::string word_, escape_, high_surrogate_;
  bool repaired_ = false;
};

}  // namespace strait
