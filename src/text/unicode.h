#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/marked_text.h"

namespace strait {

struct CodePoint {
  int32_t value;  // negative for a byte that begins no valid character
  size_t length;
};

// The character that starts at `offset`, which is inside the text.
CodePoint code_point_at(std::string_view text, size_t offset);
std::string to_utf8(int32_t code_point);
inline bool is_ascii(char byte) { return (byte & 0x80) == 0; }
inline bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

// Fails unless `text` is UTF-8. `what` names it in the message.
void require_utf8(std::string_view text, std::string_view what);

// Normalisation form C of a range of valid UTF-8, as `tokenizers` computes it. Nothing if the range
// already has that form.
std::optional<MarkedText> normalize_nfc(const MarkedText& text, size_t begin, size_t end);

}  // namespace strait
