#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"

namespace strait {
namespace {

// `tokenizers` normalises by Unicode 9, so it neither reorders nor composes these later characters.
constexpr std::pair<int32_t, int32_t> kAfterUnicode9[] = {
    {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
    {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},
    {0x1ABF, 0x1ADD},   {0x1AE0, 0x1AEB},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},
    {0x105C9, 0x105E4}, {0x10D24, 0x10D27}, {0x10D69, 0x10D6D}, {0x10EAB, 0x10EAC},
    {0x10EFA, 0x10EFB}, {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85},
    {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11383, 0x113D0}, {0x1145E, 0x1145E},
    {0x11839, 0x1183A}, {0x11930, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34},
    {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42}, {0x11D44, 0x11D45},
    {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x1611E, 0x16129}, {0x1612F, 0x1612F},
    {0x16D67, 0x16D6A}, {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136},
    {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF}, {0x1E4EC, 0x1E4EF}, {0x1E5EE, 0x1E5EF},
    {0x1E6E3, 0x1E6F5}};

// Common characters that are normal as they stand, and never join the character before them.
constexpr std::pair<int32_t, int32_t> kSettled[] = {
    {0x0000, 0x02FF}, {0x0388, 0x0482}, {0x0621, 0x064A},  {0x2002, 0x20CF},
    {0x2500, 0x27BF}, {0x3000, 0x3029}, {0x3041, 0x3096},  {0x309B, 0x9FFF},
    {0xAC00, 0xD7A3}, {0xFF00, 0xFFEF}, {0x1F300, 0x1FAFF}};

// Most of a Chinese or Japanese text, which is worth sparing the search above.
constexpr bool is_ideograph(int32_t value) { return value >= 0x3400 && value <= 0x9FFF; }

bool is_in(std::span<const std::pair<int32_t, int32_t>> ranges, int32_t value) {
  const auto range =
      std::ranges::lower_bound(ranges, value, {}, &std::pair<int32_t, int32_t>::second);
  return range != ranges.end() && range->first <= value;
}

// The first byte from `at` on that is not ASCII, or the end.
size_t skip_ascii(std::string_view text, size_t at) {
  if (at < text.size() && !is_ascii(text[at])) return at;
  for (uint64_t word = 0; at + sizeof word <= text.size(); at += sizeof word) {
    std::memcpy(&word, text.data() + at, sizeof word);
    if ((word & 0x8080808080808080) != 0) break;
  }
  while (at < text.size() && is_ascii(text[at])) ++at;
  return at;
}

int combining_class(int32_t value) { return utf8proc_get_property(value)->combining_class; }

// In three steps, because utf8proc_NFC takes quadratic time to order a long run of marks.
std::string compose(std::string_view text) {
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  std::vector<int32_t> points;
  points.reserve(text.size());
  for (size_t at = 0; at < text.size();) {
    const CodePoint point = code_point_at(text, at);
    std::array<int32_t, 4> parts{};  // the longest canonical decomposition
    const auto count =
        utf8proc_decompose_char(point.value, parts.data(), parts.size(), kOptions, nullptr);
    points.insert(points.end(), parts.begin(), parts.begin() + count);
    at += point.length;
  }
  for (auto marks = points.begin(); marks != points.end();) {
    const auto end = std::ranges::find(marks, points.end(), 0, combining_class);
    if (end - marks > 1) std::ranges::stable_sort(marks, end, {}, combining_class);
    marks = end == points.end() ? end : end + 1;
  }
  points.push_back(0);  // room for the terminator that utf8proc_reencode writes
  const auto size = utf8proc_reencode(points.data(), std::ssize(points) - 1, kOptions);
  return {reinterpret_cast<const char*>(points.data()), static_cast<size_t>(size)};
}

}  // namespace

CodePoint decode_code_point(std::string_view text, size_t offset) {
  int32_t value = 0;
  const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()) + offset,
                                       static_cast<utf8proc_ssize_t>(text.size() - offset), &value);
  return length < 0 ? CodePoint{-1, 1} : CodePoint{value, static_cast<size_t>(length)};
}

std::string to_utf8(int32_t code_point) {
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code_point, bytes.data())};
}

void require_utf8(std::string_view text, std::string_view what) {
  for (size_t at = 0; (at = skip_ascii(text, at)) < text.size();) {
    const CodePoint point = code_point_at(text, at);
    if (point.value < 0) {
      fail("{} is not valid UTF-8 (byte 0x{:02X} at offset {}); convert it to UTF-8", what,
           static_cast<uint8_t>(text[at]), at);
    }
    at += point.length;
  }
}

std::optional<MarkedText> normalize_nfc(const MarkedText& text, size_t begin, size_t end) {
  const std::string_view bytes = std::string_view(text.str()).substr(0, end);
  const auto may_change = [](int32_t value) {
    return !is_ideograph(value) && !is_in(kSettled, value) && !is_in(kAfterUnicode9, value);
  };
  std::optional<MarkedText> result;
  size_t copied = begin;
  for (size_t at = begin; (at = skip_ascii(bytes, at)) < end;) {
    CodePoint point = code_point_at(bytes, at);
    if (!may_change(point.value)) {
      at += point.length;
      continue;
    }
    // The character before the run may take an accent from it.
    size_t first = at > begin ? at - 1 : at;
    while (is_continuation_byte(bytes[first])) --first;
    if (is_in(kAfterUnicode9, code_point_at(bytes, first).value)) first = at;
    do {
      at += point.length;
      if (at < end) point = code_point_at(bytes, at);
    } while (at < end && may_change(point.value));
    const std::string_view run = bytes.substr(first, at - first);
    const std::string composed = compose(run);
    if (composed == run) continue;
    if (!result) result.emplace();
    result->append(text, copied, first - copied);
    result->append(composed, text.origin(first, run.size()));
    copied = at;
  }
  if (result) result->append(text, copied, end - copied);
  return result;
}

}  // namespace strait
