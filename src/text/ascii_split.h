#pragma once

#include <cstddef>
#include <string_view>

namespace strait {

// The length of a pattern's match at the start of `text`, or 0 if a character beyond ASCII may
// decide it. It is several times quicker than the regex, which stays the definition.
using AsciiSplit = size_t (*)(std::string_view text);

// Null unless the pattern is Qwen's or GPT-2's.
AsciiSplit ascii_split_for(std::string_view pattern);

}  // namespace strait
