#include "text/ascii_split.h"

#include <array>
#include <cstdint>

#include "text/tokenizer_spec.h"

namespace strait {
namespace {

// They differ only in combining marks.
constexpr std::string_view kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen35Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

enum Class : uint8_t {
  kEnd = 0,
  kLetter = 1,
  kDigit = 2,
  kSymbol = 4,
  kBlank = 8,
  kNewline = 16,
  kSpace = kBlank | kNewline,
  kBeyondAscii = 32,
};

constexpr auto kClasses = [] {
  std::array<Class, 256> classes{};
  for (int c = 0; c < 256; ++c) classes[c] = c < 128 ? kSymbol : kBeyondAscii;
  for (int c = 'a'; c <= 'z'; ++c) classes[c] = classes[c - 'a' + 'A'] = kLetter;
  for (int c = '0'; c <= '9'; ++c) classes[c] = kDigit;
  for (const char c : {' ', '\t', '\v', '\f'}) classes[c] = kBlank;
  classes['\r'] = classes['\n'] = kNewline;
  return classes;
}();

Class class_at(std::string_view text, size_t at) {
  return at < text.size() ? kClasses[static_cast<unsigned char>(text[at])] : kEnd;
}

// The end of the run of a class from `at` on, or 0 if it may go on beyond ASCII.
size_t end_of_run(std::string_view text, size_t at, Class members) {
  while ((class_at(text, at) & members) != 0) ++at;
  return class_at(text, at) == kBeyondAscii ? 0 : at;
}

// \s+(?!\S)|\s+ leaves the last space of a run to the word after it.
size_t spaces_before_word(std::string_view text, size_t end) {
  return end > 1 && end < text.size() ? end - 1 : end;
}

size_t split_as_qwen(std::string_view text) {
  const Class first = class_at(text, 0);
  const Class second = class_at(text, 1);
  if (first == kDigit) return 1;
  // An apostrophe before a letter may begin a contraction.
  if (first == kBeyondAscii || (text[0] == '\'' && second == kLetter)) return 0;
  if (first == kLetter || (first != kNewline && second == kLetter)) {
    return end_of_run(text, 1, kLetter);
  }
  if (first == kSymbol || (text[0] == ' ' && second == kSymbol)) {
    const size_t end = end_of_run(text, 1, kSymbol);
    return end == 0 ? 0 : end_of_run(text, end, kNewline);
  }
  const size_t end = end_of_run(text, 1, kSpace);
  for (size_t line = end; line > 0; --line) {
    if (class_at(text, line - 1) == kNewline) return line;
  }
  return spaces_before_word(text, end);
}

size_t split_as_gpt2(std::string_view text) {
  if (text[0] == '\'') return 0;
  const Class run = class_at(text, text[0] == ' ' ? 1 : 0);
  if (run == kBeyondAscii) return 0;
  if (run == kLetter || run == kDigit || run == kSymbol) return end_of_run(text, 1, run);
  return spaces_before_word(text, end_of_run(text, 1, kSpace));
}

}  // namespace

AsciiSplit ascii_split_for(std::string_view pattern) {
  if (pattern == kQwen2Pattern || pattern == kQwen35Pattern) return split_as_qwen;
  return pattern == kGpt2Pattern ? split_as_gpt2 : nullptr;
}

}  // namespace strait
