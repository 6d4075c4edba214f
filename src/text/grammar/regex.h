#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/grammar/ebnf.h"

// Writes a user's regex as EBNF, in the forms that xgrammar matches fast.
namespace strait::grammar {

enum class RegexUse : uint8_t {
  kAnswer,  // matches a whole answer
  kSchema,  // a schema's pattern, which matches no character that JSON would escape
  kHint,    // the same, where leaving it out is better than a long wait
};

// A sequence, which must not be put in brackets. That of an answer must end its grammar.
std::string regex_expression(std::string_view regex, RegexUse use, SizeBudget& budget);

}  // namespace strait::grammar
