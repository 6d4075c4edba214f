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

std::string to_utf8(int32_t code_point);
inline bool is_ascii(char byte) { return (byte & 0x80) == 0; }
inline bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

// As code_point_at(), by a call into the library.
CodePoint decode_code_point(std::string_view text, size_t offset);

// The character that starts at `offset`, which is inside the text.
inline CodePoint code_point_at(std::string_view text, size_t offset) {
  // Chinese and Japanese begin with these bytes, after which any two continuation bytes are valid.
  const auto lead = static_cast<uint8_t>(text[offset]);
  if (lead >= 0xE1 && lead <= 0xEC && offset + 2 < text.size() &&
      is_continuation_byte(text[offset + 1]) && is_continuation_byte(text[offset + 2])) {
    return {(lead & 0xF) << 12 | (text[offset + 1] & 0x3F) << 6 | (text[offset + 2] & 0x3F), 3};
  }
  return decode_code_point(text, offset);
}

// Fails unless `text` is UTF-8. `what` names it in the message.
void require_utf8(std::string_view text, std::string_view what);

// Normalisation form C of a range of valid UTF-8, as `tokenizers` computes it. Nothing if the range
// already has that form.
std::optional<MarkedText> normalize_nfc(const MarkedText& text, size_t begin, size_t end);

}  // namespace strait
