#include "text/grammar/ebnf.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <vector>

#include "base/error.h"
#include "text/grammar/compiler.h"
#include "text/unicode.h"

namespace strait::grammar {
namespace {

constexpr int64_t kMaxElements = 20'000;
constexpr int64_t kMaxRegexElements = 2'000;
constexpr int64_t kMaxRepetitions = 100'000;
// xgrammar writes a repetition out up to this count, and uses a counter beyond it.
constexpr int64_t kMaxCopies = 128;

// The length of the quoted text or character class that starts `text`.
size_t delimited_length(std::string_view text, char close) {
  size_t length = 1;
  while (length < text.size() && text[length] != close) length += text[length] == '\\' ? 2 : 1;
  return std::min(length + 1, text.size());
}

// How many copies the {m}, {m,} or {m,n} that starts `text` makes.
int64_t copies(std::string_view text) {
  int64_t most = 1;
  for (size_t i = 1; i < text.size() && text[i] != '}' && text[i] != '{';) {
    int64_t count = 0;
    const auto [end, error] = std::from_chars(&text[i], text.data() + text.size(), count);
    if (error == std::errc::result_out_of_range || count > kMaxRepetitions) {
      fail("a repetition count is over {}; use * or +", kMaxRepetitions);
    }
    most = std::max(most, count);
    i = std::max<size_t>(i + 1, end - text.data());
  }
  return std::min(most, kMaxCopies);
}

void check_nesting(size_t depth) {
  if (depth > kMaxNesting) fail("groups nest more than {} deep; flatten them", kMaxNesting);
}

size_t regex_item_length(std::string_view rest) {
  if (rest[0] == '[') return delimited_length(rest, ']');
  if (rest[0] == '{') return delimited_length(rest, '}');
  if (rest.starts_with("(?:")) return 3;
  if (rest[0] != '\\' || rest.size() == 1) return code_point_at(rest, 0).length;
  return rest.starts_with("\\u{") ? delimited_length(rest, '}') : 1 + code_point_at(rest, 1).length;
}

// A regex without its anchors, and with '.' spelled out, since xgrammar's matches a line break too.
struct PlainRegex {
  std::string text;
  bool anchored_start = false;
  bool anchored_end = false;
  int64_t size = 0;
};

PlainRegex simplify_regex(std::string_view regex) {
  PlainRegex plain;
  std::vector<int64_t> sizes{0};  // of the open groups
  int64_t last = 0;               // the size of what a repetition would copy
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
    if (item[0] == '(') {
      sizes.push_back(0);
      check_nesting(sizes.size() - 1);
    } else if (item == ")" && sizes.size() > 1) {
      last = sizes.back() + 1;
      sizes.pop_back();
      sizes.back() += last;
    } else if (item[0] == '{') {
      const int64_t repeated = last * copies(item);
      sizes.back() += repeated - last;
      last = repeated;
    } else if (item == "*" || item == "+" || item == "?") {
      // Each wraps what precedes it, so a run of them would nest without limit.
      if (rest.starts_with('*') || rest.starts_with('+') || rest.starts_with("??")) {
        fail("one quantifier follows another; remove the second");
      }
    } else {
      last = 1 + static_cast<int64_t>(item.size()) / 32;
      sizes.back() += last;
    }
    if (sizes.back() > kMaxRegexElements) {
      fail("the regex has over {} elements with its repetitions written out; shorten it",
           kMaxRegexElements);
    }
    at_start = item[0] == '(' || item == "|";
    plain.text += item == "." ? "[^\\n]" : item;
  }
  plain.size = sizes.front();
  return plain;
}

bool is_name_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '-' || c == '.';
}

// Macros such as Regex() would get round the limits.
void check_name(std::string_view name) {
  for (const std::string_view macro :
       {"Regex", "Substring", "TagDispatch", "Token", "ExcludeToken", "TokenTagDispatch"}) {
    if (name == macro) fail("the name {} is reserved; write plain EBNF", name);
  }
}

}  // namespace

void SizeBudget::spend(int64_t elements) {
  spent_ += elements;
  if (spent_ > kMaxElements) {
    fail("the grammar has over {} elements with its repetitions written out; make it smaller",
         kMaxElements);
  }
}

std::string literal(std::string_view text) {
  require_utf8(text, "the text");
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '\0') fail("a NUL character is not supported; remove it");
    const bool plain = static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
    quoted += plain ? std::string(1, c) : fmt::format("\\u{:04x}", static_cast<int>(c));
  }
  return quoted + '"';
}

std::string regex_expression(std::string_view regex, RegexUse use, SizeBudget& budget) {
  require_utf8(regex, "the regex");
  const bool ignore_case = regex.starts_with("(?i)");
  PlainRegex plain = simplify_regex(regex.substr(ignore_case ? 4 : 0));
  budget.spend(plain.size);
  const auto expression = [&](const std::string& text) {
    return fmt::format("Regex({}, json_string={})", literal((ignore_case ? "(?i)" : "") + text),
                       use == RegexUse::kSchema);
  };
  validate_ebnf("root ::= " + expression(plain.text));
  // A pattern such as ^https:// describes only one end of its string.
  if (use == RegexUse::kSchema && plain.anchored_start != plain.anchored_end &&
      plain.text.find('|') == std::string::npos) {
    plain.text = plain.anchored_start ? plain.text + ".*" : ".*" + plain.text;
  }
  return expression(plain.text);
}

void check_grammar(std::string_view ebnf) {
  require_utf8(ebnf, "the grammar");
  if (ebnf.find('\0') != std::string_view::npos) fail("it holds a NUL character; remove it");
  if (ebnf.find("::=") == std::string_view::npos) {
    fail("it has no EBNF rule, and Lark is not supported; write rules as root ::= ...");
  }
  SizeBudget budget;
  size_t depth = 0;
  char previous = '\0';  // the first byte of the last item that is not blank
  for (std::string_view rest = ebnf; !rest.empty();) {
    const char first = rest[0];
    size_t length = 1;
    if (first == '#') {
      length = std::min(rest.find_first_of("\r\n"), rest.size());
    } else if (first == '"' || first == '[') {
      length = delimited_length(rest, first == '[' ? ']' : '"');
      budget.spend(1 + static_cast<int64_t>(length) / 32);
    } else if (first == '{') {
      budget.spend(copies(rest));
    } else if (first == '(') {
      check_nesting(++depth);
    } else if (first == ')' && depth > 0) {
      --depth;
    } else if (rest.starts_with("::=") && previous == '[') {
      fail("options of rules are not supported; write plain EBNF");
    } else if (is_name_character(first)) {
      length = std::ranges::find_if_not(rest, is_name_character) - rest.begin();
      check_name(rest.substr(0, length));
      budget.spend(1);
    }
    if (first != '#' && std::isspace(static_cast<unsigned char>(first)) == 0) previous = first;
    rest.remove_prefix(length);
  }
}

}  // namespace strait::grammar
