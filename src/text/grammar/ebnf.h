#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

// Writes users' text and regexes as EBNF, and keeps them within limits that xgrammar can handle.
// Its work grows with a grammar's size once repetitions are written out, which is what is counted.
namespace strait::grammar {

inline constexpr size_t kMaxSourceBytes = 256 << 10;
inline constexpr int kMaxNesting = 64;

// The size of one request's grammar so far.
class SizeBudget {
 public:
  // Fails once the total is too large.
  void spend(int64_t elements);

 private:
  int64_t spent_ = 0;
};

// The expression that matches exactly `text`.
std::string literal(std::string_view text);

enum class RegexUse : uint8_t {
  kAnswer,  // matches a whole answer
  kSchema,  // a schema's pattern, which matches no character that JSON would escape
  kHint,    // the same, where leaving it out is better than a long wait
};

// A sequence, which must not be put in brackets. That of an answer must end its grammar.
std::string regex_expression(std::string_view regex, RegexUse use, SizeBudget& budget);

// Fails if a user's grammar is too large, or is more than plain EBNF.
void check_grammar(std::string_view ebnf);

}  // namespace strait::grammar
