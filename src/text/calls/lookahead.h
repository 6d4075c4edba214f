#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string_view>

#include "text/calls/json_stream.h"

namespace strait {

// Matches markup at the start of text that may be incomplete. Every step is bounded, so a match may
// be tried afresh each time that more text comes.
class Lookahead {
 public:
  Lookahead(std::string_view text, bool turn_ended) : text_(text), turn_ended_(turn_ended) {}

  size_t taken() const { return at_; }
  // Whether more text could change one of the answers given so far.
  bool undecided() const { return starved_ && !turn_ended_; }

  bool sees(std::string_view literal) {
    if (rest().starts_with(literal)) return true;
    starved_ |= literal.starts_with(rest());
    return false;
  }

  bool take(std::string_view literal) {
    if (!sees(literal)) return false;
    at_ += literal.size();
    return true;
  }

  // The same, after any spaces.
  bool take_next(std::string_view literal) {
    skip_spaces();
    return take(literal);
  }

  // The text up to `close`, which is taken too.
  std::optional<std::string_view> take_name(char close) {
    const char stops[] = {close, '<', '\n'};
    const std::string_view window = rest().substr(0, kMaxNameBytes + 1);
    const size_t end = window.find_first_of(std::string_view(stops, std::size(stops)));
    starved_ |= end == std::string_view::npos && window.size() <= kMaxNameBytes;
    if (end == std::string_view::npos || window[end] != close) return std::nullopt;
    at_ += end + 1;
    return window.substr(0, end);
  }

  // Whether only spaces come before the end of the turn.
  bool take_end_of_turn() {
    skip_spaces();
    starved_ |= rest().empty();
    return rest().empty();
  }

  void skip_spaces() {
    const std::string_view window = rest().substr(0, kMaxSpaces);
    at_ += std::min(window.find_first_not_of(kJsonSpaces), window.size());
  }

 private:
  static constexpr size_t kMaxNameBytes = 1024;
  static constexpr size_t kMaxSpaces = 256;

  std::string_view rest() const { return text_.substr(at_); }

  std::string_view text_;
  bool turn_ended_;
  size_t at_ = 0;
  bool starved_ = false;
};

}  // namespace strait
