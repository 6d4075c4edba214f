#include "text/split_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "base/error.h"

namespace strait {
namespace {

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// The patterns are written for Oniguruma, whose \s leaves out U+180E where PCRE2's takes it.
std::string from_oniguruma(std::string_view pattern) {
  std::string result;
  for (size_t at = 0; at < pattern.size();) {
    const std::string_view unit = pattern.substr(at, pattern[at] == '\\' ? 2 : 1);
    result += unit == "\\s" ? "\\p{White_Space}" : unit == "\\S" ? "\\P{White_Space}" : unit;
    at += unit.size();
  }
  return result;
}

}  // namespace

SplitPattern::SplitPattern(std::string_view pattern) : ascii_split_(ascii_split_for(pattern)) {
  const std::string source = from_oniguruma(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                            &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) {
    fail("the tokenizer's pattern {:?} does not compile ({}); download the model again", pattern,
         error_text(error));
  }
  compiled_ = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0;
}

void SplitPattern::split(std::string_view text,
                         const std::function<void(std::string_view)>& visit) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  // The usual patterns go over a run of spaces a few times, which the default limit is too low for.
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_match_limit(context.get(), std::min<size_t>(10'000'000 + 4 * text.size(), UINT32_MAX));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  const auto search = compiled_ ? pcre2_jit_match : pcre2_match;
  for (size_t at = 0; at < text.size();) {
    if (const size_t length = ascii_split_ ? ascii_split_(text.substr(at)) : 0; length > 0) {
      visit(text.substr(at, length));
      at += length;
      continue;
    }
    const int found = search(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                             at, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), context.get());
    if (found == PCRE2_ERROR_NOMATCH) return visit(text.substr(at));
    if (found < 0) {
      fail("the tokenizer's pattern gave up on this text ({}); use the model's original tokenizer",
           error_text(found));
    }
    if (bounds[0] > at) visit(text.substr(at, bounds[0] - at));
    visit(text.substr(bounds[0], bounds[1] - bounds[0]));
    at = bounds[1];
  }
}

}  // namespace strait
