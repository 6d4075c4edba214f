#include "text/calls/argument_writer.h"

#include <algorithm>
#include <utility>

namespace strait {
namespace {

using enum ArgumentType::Bit;

// So much of a value is held back while it may yet turn out to be a string.
constexpr size_t kHeldBytes = 256;

uint8_t bit_of_word(std::string_view json) {
  if (json == "null") return kNull;
  if (json == "true" || json == "false") return kBoolean;
  return json.find_first_of(".eE") == std::string_view::npos ? kInteger : kFraction;
}

}  // namespace

ArgumentWriter::ArgumentWriter(std::string_view key, const ArgumentType& type, std::string& out)
    : type_(&type), key_("\"") {
  append_json_escaped(key, key_);
  key_ += "\": ";
  out += key_;
  if (type.bits == kString) become_string(out);
}

void ArgumentWriter::push(std::string_view text, std::string& out) {
  for (; !text.empty() && form_ != Form::kString; text.remove_prefix(1)) {
    const char c = text.front();
    text_ += c;
    const bool fits = form_ == Form::kUndecided ? push_undecided(c) : push_in_container(c, out);
    if (!fits) become_string(out);
  }
  append_json_escaped(text, out);
}

void ArgumentWriter::finish(std::string& out) {
  if (form_ == Form::kContainer && container_.done()) {
    out += held_json_;
  } else if (form_ == Form::kUndecided && !as_word().empty()) {
    out += as_word();
  } else {
    if (form_ != Form::kString) become_string(out);
    out += '"';
  }
}

bool ArgumentWriter::push_undecided(char c) {
  const bool opens = c == '{' || c == '[';
  if (opens && text_.find_first_not_of(kJsonSpaces) == text_.size() - 1) {
    if (allows_string() && !type_->allows(c == '{' ? kObject : kArray)) return false;
    form_ = Form::kContainer;
    return container_.push(c, held_json_);
  }
  // Where a string is allowed, spaces are data.
  return text_.size() <= kHeldBytes &&
         (is_word_character(c) || (is_json_space(c) && !allows_string()));
}

bool ArgumentWriter::push_in_container(char c, std::string& out) {
  if (!container_.push(c, streaming_container_ ? out : held_json_)) return false;
  if (container_.repaired() && allows_string()) return false;
  if (!streaming_container_ && text_.size() > kHeldBytes) {
    out += std::exchange(held_json_, {});
    streaming_container_ = true;
  }
  return true;
}

// Empty if the whole text is better read as a string.
std::string_view ArgumentWriter::as_word() const {
  std::string_view word = text_;
  word = word.substr(0, word.find_last_not_of(kJsonSpaces) + 1);
  word.remove_prefix(std::min(word.find_first_not_of(kJsonSpaces), word.size()));
  const std::string_view json = json_word(word);
  if (!allows_string()) return json;
  const bool listed = std::ranges::count(type_->string_words, word) > 0;
  return !listed && type_->allows(bit_of_word(json)) ? json : std::string_view();
}

void ArgumentWriter::become_string(std::string& out) {
  if (streaming_container_) {
    // What was sent cannot be taken back. Of two members with one key, JSON readers keep the last.
    container_.close(out);
    out += ", " + key_;
  }
  out += '"';
  append_json_escaped(std::exchange(text_, {}), out);
  form_ = Form::kString;
}

}  // namespace strait
