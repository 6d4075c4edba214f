#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace strait::grammar {

// The EBNF class [^...] that matches what one class of a regex does, but for NUL. `item` is that
// class as the regex has it, and `expression` the EBNF that matches it. Empty if it is written in
// a way that is not understood here.
std::optional<std::string> as_negated_class(std::string_view item, const std::string& expression);

}  // namespace strait::grammar
