#include "text/grammar/character_class.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <memory>
#include <set>
#include <vector>

#include "text/grammar/compiler.h"
#include "text/unicode.h"

namespace strait::grammar {
namespace {

constexpr int32_t kEndOfUnicode = 0x110000;

// The code points at which a class may start or stop matching. Empty if they cannot be told.
std::vector<int32_t> edges_of(std::string_view item) {
  // Those of \s.
  std::set<int32_t> edges = {0xA0,   0xA1,   0x1680, 0x1681, 0x2000, 0x200B, 0x2028, 0x202A,
                             0x202F, 0x2030, 0x205F, 0x2060, 0x3000, 0x3001, 0xFEFF, 0xFF00};
  for (int32_t point = 1; point <= 0x80; ++point) edges.insert(point);
  for (size_t at = 0; at < item.size(); at += code_point_at(item, at).length) {
    int32_t point = code_point_at(item, at).value;
    const std::string_view rest = item.substr(at);
    if (rest.starts_with("\\u") || rest.starts_with("\\x")) {
      const std::string_view digits = rest.substr(2, rest[1] == 'u' ? 4 : 2);
      const auto read = std::from_chars(digits.data(), digits.data() + digits.size(), point, 16);
      if (read.ptr != std::to_address(digits.end())) return {};
    }
    const bool by_surrogates = point >= 0xD7FF && point <= 0xDFFF;
    if (rest.starts_with("\\U") || by_surrogates || point < 0) return {};
    edges.insert({point, point + 1});
  }
  edges.erase(0);
  edges.erase(kEndOfUnicode);
  return {edges.begin(), edges.end()};
}

}  // namespace

// xgrammar is asked about each edge, so that only it has to know what a class means.
std::optional<std::string> as_negated_class(std::string_view item, const std::string& expression) {
  std::vector<int32_t> edges = edges_of(item);
  if (edges.empty()) return std::nullopt;
  std::vector<std::string> samples(edges.size());
  std::ranges::transform(edges, samples.begin(), to_utf8);
  const std::vector<bool> matched = matches_each("root ::= " + expression, samples);
  edges.push_back(kEndOfUnicode);
  std::string excluded = "[^\\u0000";
  for (size_t i = 0; i < matched.size(); ++i) {
    if (!matched[i]) excluded += fmt::format("\\U{:08x}-\\U{:08x}", edges[i], edges[i + 1] - 1);
  }
  return excluded + ']';
}

}  // namespace strait::grammar
