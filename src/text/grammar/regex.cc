#include "text/grammar/regex.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "base/error.h"
#include "text/grammar/character_class.h"
#include "text/grammar/compiler.h"
#include "text/unicode.h"

namespace strait::grammar {
namespace {

constexpr int64_t kMaxRegexElements = 2'000;
constexpr int64_t kMaxHintElements = 256;
// Each copy of a repetition costs a pass over the vocabulary, and so many are cheaper to count.
constexpr int64_t kLeastCounted = 9;

// The same repetition in counts that xgrammar writes out. In a regex, its counter would try most of
// the vocabulary again for each token.
std::string in_small_counts(const std::string& item, Repetition repetition) {
  const auto [min, max] = repetition;
  if (repetition.copies() <= kMaxCopies || (max >= 0 && max < min)) {
    return fmt::format("{}{{{},{}}}", item, min, max < 0 ? "" : std::to_string(max));
  }
  std::string longer = fmt::format("{}{{{}}}{}", item, kMaxCopies,
                                   in_small_counts(item, {std::max<int64_t>(min - kMaxCopies, 0),
                                                          max < 0 ? max : max - kMaxCopies}));
  if (min >= kMaxCopies) return longer;
  return fmt::format("(?:{}|{})", in_small_counts(item, {min, kMaxCopies - 1}), longer);
}

bool is_quantifier(char c) { return c == '*' || c == '+' || c == '?' || c == '{'; }

size_t regex_item_length(std::string_view rest) {
  if (rest[0] == '[') return delimited_length(rest, ']');
  if (rest[0] == '{' || rest.starts_with("\\u{")) return delimited_length(rest, '}');
  if (rest.starts_with("(?:")) return 3;
  if (rest.starts_with("\\u")) return std::min<size_t>(6, rest.size());
  if (rest.starts_with("\\U")) return std::min<size_t>(10, rest.size());
  if (rest.starts_with("\\x")) return std::min<size_t>(4, rest.size());
  if (rest[0] != '\\' || rest.size() == 1) return code_point_at(rest, 0).length;
  return 1 + code_point_at(rest, 1).length;
}

bool is_class(std::string_view item) {
  return item[0] == '[' || item == "." ||
         (item.size() == 2 && item[0] == '\\' &&
          std::string_view("dDsSwW").find(item[1]) != std::string_view::npos);
}

// A class that is repeated up to the end of a regex.
struct Tail {
  size_t start = 0;  // in the plain text
  std::string item;
  Repetition repetition;
};

// A regex without its anchors, and with '.' spelled out, since xgrammar's matches a line break too.
struct PlainRegex {
  std::string text;
  bool anchored_start = false;
  bool anchored_end = false;
  int64_t size = 0;
  std::optional<Tail> tail;
};

PlainRegex simplify_regex(std::string_view regex, int64_t max_size) {
  struct Part {
    size_t start = 0;  // in the plain text
    int64_t size = 0;
    bool is_class = false;
  };
  PlainRegex plain;
  bool has_alternatives = false;  // outside any group
  std::vector<Part> groups(1);    // the open ones, inside the whole regex
  Part last;                      // what a quantifier would repeat
  bool at_start = true;           // of an alternative
  for (std::string_view rest = regex; !rest.empty();) {
    std::string_view item = rest.substr(0, regex_item_length(rest));
    if (rest.starts_with("(?=") || rest.starts_with("(?!")) {
      fail("lookahead is not supported; write the regex without it");
    }
    rest.remove_prefix(item.size());
    if (at_start && (item == "^" || item == "\\A")) {
      plain.anchored_start = true;
      continue;
    }
    if ((rest.empty() || rest[0] == '|' || rest[0] == ')') &&
        (item == "$" || item == "\\Z" || item == "\\z")) {
      plain.anchored_end = true;
      continue;
    }
    at_start = item[0] == '(' || item == "|";
    has_alternatives |= item == "|" && groups.size() == 1;
    plain.tail.reset();
    Repetition repetition;
    if (item[0] == '(') {
      groups.push_back({.start = plain.text.size()});
      check_nesting(groups.size() - 1);
    } else if (item == ")" && groups.size() > 1) {
      last = {groups.back().start, groups.back().size + 1};
      groups.pop_back();
      groups.back().size += last.size;
    } else if (is_quantifier(item[0])) {
      // Each wraps what precedes it, so a run of them would nest without limit. One '?' means lazy.
      if (rest.starts_with('?')) rest.remove_prefix(1);
      if (!rest.empty() && is_quantifier(rest[0])) {
        fail("one quantifier follows another; remove the second");
      }
      if (item[0] == '{') repetition = read_repetition(item);
      groups.back().size += last.size * (repetition.copies() - 1);
      if (last.is_class && repetition.copies() >= kLeastCounted && !has_alternatives) {
        plain.tail = {last.start, plain.text.substr(last.start), repetition};
      }
    } else {
      last = {plain.text.size(), 1 + static_cast<int64_t>(item.size()) / 32, is_class(item)};
      groups.back().size += last.size;
    }
    if (groups.back().size > max_size) {
      fail("the regex has over {} elements with its repetitions written out; shorten it", max_size);
    }
    if (repetition.copies() > kMaxCopies && last.size > 0 && item.ends_with('}')) {
      plain.text.replace(last.start, std::string::npos,
                         in_small_counts(plain.text.substr(last.start), repetition));
    } else {
      plain.text += item == "." ? "[^\\n]" : item;
    }
    if (at_start) last = {};
  }
  plain.size = groups.front().size;
  return plain;
}

}  // namespace

std::string regex_expression(std::string_view regex, RegexUse use, SizeBudget& budget) {
  require_utf8(regex, "the regex");
  const bool ignore_case = regex.starts_with("(?i)");
  PlainRegex plain = simplify_regex(regex.substr(ignore_case ? 4 : 0),
                                    use == RegexUse::kHint ? kMaxHintElements : kMaxRegexElements);
  budget.spend(plain.size);
  const auto expression = [&](const std::string& text) {
    return fmt::format("Regex({}, json_string={})", literal((ignore_case ? "(?i)" : "") + text),
                       use != RegexUse::kAnswer);
  };
  validate_ebnf("root ::= " + expression(plain.text));
  // A pattern such as ^https:// describes only one end of its string.
  if (use != RegexUse::kAnswer && plain.anchored_start != plain.anchored_end &&
      plain.text.find('|') == std::string::npos) {
    plain.text = plain.anchored_start ? plain.text + ".*" : ".*" + plain.text;
    if (plain.tail) plain.tail->start += 2;
    if (plain.anchored_start) plain.tail.reset();
  }
  // xgrammar counts a negated class, without writing it out, if a character that it excludes comes
  // next. That is a string's quote, a parameter's line break or the end mark.
  const auto counted =
      plain.tail ? as_negated_class(plain.tail->item, expression(plain.tail->item)) : std::nullopt;
  if (!counted) return expression(plain.text);
  const auto [min, max] = plain.tail->repetition;
  const std::string head = plain.text.substr(0, plain.tail->start);
  return fmt::format("{} {}{{{},{}}}{}", head.empty() ? "" : expression(head), *counted, min,
                     max < 0 ? "" : std::to_string(max), use == RegexUse::kAnswer ? kEndMark : "");
}

}  // namespace strait::grammar
