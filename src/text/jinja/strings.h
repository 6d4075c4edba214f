#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "text/jinja/value.h"

// Python's string operations, which count characters and not bytes.
namespace strait::jinja {

enum class Ends { kLeft, kRight, kBoth };

// Takes whitespace, or else any of `characters`, off the ends.
std::string_view strip(std::string_view text, Ends ends,
                       std::optional<std::string_view> characters = std::nullopt);
size_t character_count(std::string_view text);
// Where the character numbered `index` starts.
size_t byte_offset(std::string_view text, size_t index);

Value call_string_method(std::string_view name, const MarkedText& text, const Arguments& arguments);

}  // namespace strait::jinja
