#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/jinja/printing.h"
#include "text/jinja/work.h"
#include "text/unicode.h"

namespace strait::jinja {
namespace {

// As str.isspace.
bool is_space(int32_t point) {
  const utf8proc_property_t* property = utf8proc_get_property(point);
  return property->category == UTF8PROC_CATEGORY_ZS ||
         property->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         property->bidi_class == UTF8PROC_BIDI_CLASS_B ||
         property->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

bool given(const Value& value) { return value.is_defined() && !value.is_none(); }

// A count of -1, like none at all, means no limit.
size_t limit_of(const Value& count) {
  return given(count) && count.integer() >= 0 ? count.integer() : kNpos;
}

// At worst all of the needle is compared at each place, some 64 bytes at a time.
void charge_search(std::string_view text, std::string_view needle) {
  charge_work(text.size() * (needle.size() / 64));
}

// `part` is a view into `text`.
Value piece(const MarkedText& text, std::string_view part) {
  return Value::of_text(text.substr(part.data() - text.str().data(), part.size()));
}

List split_on_spaces(const MarkedText& text, size_t limit) {
  List parts;
  for (std::string_view rest = strip(text.str(), Ends::kLeft); !rest.empty();) {
    size_t end = parts.size() == limit ? rest.size() : 0;
    while (end < rest.size() && !is_space(code_point_at(rest, end).value)) {
      end += code_point_at(rest, end).length;
    }
    parts.push_back(piece(text, rest.substr(0, end)));
    check_item_count(parts.size());
    rest = strip(rest.substr(end), Ends::kLeft);
  }
  return parts;
}

List split(const MarkedText& text, std::string_view separator, size_t limit, bool from_right) {
  if (separator.empty()) fail("cannot split on an empty string");
  charge_search(text.str(), separator);
  List parts;
  std::string_view rest = text.str();
  while (parts.size() < limit) {
    const size_t at = from_right ? rest.rfind(separator) : rest.find(separator);
    if (at == kNpos) break;
    const std::string_view before = rest.substr(0, at);
    const std::string_view after = rest.substr(at + separator.size());
    parts.push_back(piece(text, from_right ? after : before));
    check_item_count(parts.size());
    rest = from_right ? before : after;
  }
  parts.push_back(piece(text, rest));
  if (from_right) std::ranges::reverse(parts);
  return parts;
}

List split_lines(const MarkedText& text) {
  List lines;
  for (std::string_view rest = text.str(); !rest.empty();) {
    const size_t end = std::min(rest.find_first_of("\n\r\v\f\x1c\x1d\x1e"), rest.size());
    lines.push_back(piece(text, rest.substr(0, end)));
    check_item_count(lines.size());
    rest.remove_prefix(std::min(rest.size(), end + (rest.substr(end, 2) == "\r\n" ? 2 : 1)));
  }
  return lines;
}

Value join(const MarkedText& separator, const List& parts) {
  MarkedText joined;
  for (const Value& part : parts) {
    if (&part != &parts.front()) joined.append(separator);
    joined.append(part.text());
    check_text_size(joined.size());
  }
  return Value::of_text(std::move(joined));
}

Value change_case(const MarkedText& text, std::string_view style) {
  MarkedText changed;
  bool in_word = false;
  for (size_t at = 0; at < text.size();) {
    const auto [point, length] = code_point_at(text.str(), at);
    const bool upper =
        style == "upper" || (style == "title" && !in_word) || (style == "capitalize" && at == 0);
    changed.append(to_utf8(upper ? utf8proc_toupper(point) : utf8proc_tolower(point)),
                   text.origin(at, length));
    in_word = utf8proc_isupper(point) || utf8proc_islower(point);
    at += length;
  }
  return Value::of_text(std::move(changed));
}

bool has_affix(std::string_view text, const Value& affix, bool at_start) {
  if (!affix.is_list())
    return at_start ? text.starts_with(affix.str()) : text.ends_with(affix.str());
  return std::ranges::any_of(affix.list(),
                             [&](const Value& one) { return has_affix(text, one, at_start); });
}

// Fills {}, {0} and {name}. Conversions and widths are not supported.
Value format(const MarkedText& pattern, const Arguments& arguments) {
  const std::string_view text = pattern.str();
  MarkedText result;
  size_t next = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at, 2) == "{{" || text.substr(at, 2) == "}}") {
      result.append(pattern, ++at, 1);
    } else if (text[at] != '{') {
      result.append(pattern, at, 1);
    } else {
      const size_t end = text.find('}', at);
      const std::string_view field = text.substr(at + 1, end - at - 1);
      const bool is_digit = field.size() == 1 && field[0] >= '0' && field[0] <= '9';
      const Value value = arguments.get(field.empty() ? next++
                                        : is_digit    ? field[0] - '0'
                                                      : kNpos,
                                        field);
      if (end == kNpos || !value.is_defined()) fail("cannot fill the format field {:?}", field);
      print(value, result);
      at = end;
    }
  }
  return Value::of_text(std::move(result));
}

}  // namespace

std::string_view strip(std::string_view text, Ends ends,
                       std::optional<std::string_view> characters) {
  const auto is_stripped = [&](size_t at) {
    const auto [point, length] = code_point_at(text, at);
    return characters ? characters->find(text.substr(at, length)) != kNpos : is_space(point);
  };
  while (ends != Ends::kRight && !text.empty() && is_stripped(0)) {
    text.remove_prefix(code_point_at(text, 0).length);
  }
  while (ends != Ends::kLeft && !text.empty()) {
    size_t last = text.size() - 1;
    while (last > 0 && is_continuation_byte(text[last])) --last;
    if (!is_stripped(last)) break;
    text = text.substr(0, last);
  }
  return text;
}

size_t character_count(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation_byte);
}

size_t byte_offset(std::string_view text, size_t index) {
  size_t at = 0;
  for (; index > 0 && at < text.size(); --index) at += code_point_at(text, at).length;
  return at;
}

Value call_string_method(std::string_view name, const MarkedText& text,
                         const Arguments& arguments) {
  const std::string_view bytes = text.str();
  if (name == "format") return format(text, arguments);
  if (name == "replace") {
    const size_t limit = limit_of(arguments.get(2, "count"));
    return join(arguments.get(1, "new").text(),
                split(text, arguments.get(0, "old").str(), limit, false));
  }
  if (name == "split" || name == "rsplit") {
    const Value separator = arguments.get(0, "sep");
    const size_t limit = limit_of(arguments.get(1, "maxsplit"));
    if (name == "split" && !given(separator)) return Value::of_list(split_on_spaces(text, limit));
    return Value::of_list(split(text, separator.str(), limit, name == "rsplit"));
  }
  if (arguments.positional.size() > 1)
    fail("the string method {:?} takes one argument at most here", name);
  const Value first = arguments.get(0, "chars");
  if (name == "strip" || name == "lstrip" || name == "rstrip") {
    const Ends ends = name == "strip" ? Ends::kBoth : name == "lstrip" ? Ends::kLeft : Ends::kRight;
    if (given(first)) charge_search(bytes, first.str());
    return piece(text, given(first) ? strip(bytes, ends, first.str()) : strip(bytes, ends));
  }
  if (name == "startswith" || name == "endswith") {
    return Value::of_bool(has_affix(bytes, first, name == "startswith"));
  }
  if (name == "removeprefix" || name == "removesuffix") {
    const bool at_start = name == "removeprefix";
    const size_t removed = has_affix(bytes, first, at_start) ? first.str().size() : 0;
    return piece(text, bytes.substr(at_start ? removed : 0, bytes.size() - removed));
  }
  if (name == "find" || name == "rfind") {
    charge_search(bytes, first.str());
    const size_t at = name == "find" ? bytes.find(first.str()) : bytes.rfind(first.str());
    return Value::of_int(at == kNpos ? -1
                                     : static_cast<int64_t>(character_count(bytes.substr(0, at))));
  }
  if (name == "count") return Value::of_int(std::ssize(split(text, first.str(), kNpos, false)) - 1);
  if (name == "join") return join(text, first.iterate().list());
  if (name == "splitlines" && !first.truthy()) return Value::of_list(split_lines(text));
  if (name == "upper" || name == "lower" || name == "title" || name == "capitalize") {
    return change_case(text, name);
  }
  fail("the string method {:?} is not supported", name);
}

}  // namespace strait::jinja
