#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

// The pieces of EBNF text, and the limits within which xgrammar can handle a grammar. Its work
// grows with a grammar's size once repetitions are written out, which is what is counted.
namespace strait::grammar {

inline constexpr size_t kMaxSourceBytes = 256 << 10;
inline constexpr int kMaxNesting = 64;
// xgrammar writes a repetition out up to this count, and uses a counter beyond it.
inline constexpr int64_t kMaxCopies = 128;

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

struct Repetition {
  int64_t min = 0;
  int64_t max = 0;  // -1 if there is none

  int64_t copies() const { return std::max<int64_t>({min, max, 1}); }
};

// Reads the {m}, {m,} or {m,n} that starts `text`. xgrammar reports any other form.
Repetition read_repetition(std::string_view text);

// The length of the quoted text or character class that starts `text`.
size_t delimited_length(std::string_view text, char close);

void check_nesting(size_t depth);

// Fails if a user's grammar is too large, or is more than plain EBNF.
void check_grammar(std::string_view ebnf);

}  // namespace strait::grammar
