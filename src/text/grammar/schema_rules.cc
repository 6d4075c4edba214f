#include "text/grammar/schema_rules.h"

#include <set>
#include <sstream>
#include <utility>

#include "base/error.h"

namespace strait::grammar {
namespace {

constexpr std::string_view kRulePrefix = "defs_";

// xgrammar's own rule allows half a surrogate pair, which many JSON readers refuse.
constexpr std::string_view kEscapeRules = R"(
basic_escape ::= ["\\/bfnrt] | "u" [0-9a-cefA-CEF] hex hex hex | "u" [dD] [0-7] hex hex
    | "u" [dD] [89abAB] hex hex "\\u" [dD] [c-fC-F] hex hex
hex ::= [0-9a-fA-F])";

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
}

// xgrammar's own strings with a length or a pattern let in control characters and quotes, which
// would not be JSON. It matches a class that is repeated up to a quote without writing it out.
std::string json_string(const SchemaRules::StringLimits& limits) {
  constexpr std::string_view kCharacter = R"([^"\\\x00-\x1f])";
  if (!limits.expression.empty()) return fmt::format(R"("\"" {} "\"")", limits.expression);
  if (limits.max_length >= 0) {
    return fmt::format(R"("\"" {}{{{},{}}} "\"")", kCharacter, limits.min_length,
                       limits.max_length);
  }
  return fmt::format(
      R"("\"" {0}{{{1},}} "\"" | "\"" {0}{{{1},}} "\\" basic_escape basic_string_sub)", kCharacter,
      limits.min_length);
}

}  // namespace

std::vector<Json> SchemaRules::alternatives(const Json& plain) const {
  std::vector<Json> found;
  std::set<std::string> seen;
  for (std::vector<const Json*> pending{&plain}; !pending.empty();) {
    const Json& schema = *pending.back();
    pending.pop_back();
    if (schema.contains("$ref")) {
      const std::string name = schema["$ref"].get<std::string>().substr(kDefinitions.size());
      if (seen.insert(name).second) pending.push_back(&definitions_.at(name));
    } else if (schema.contains("anyOf")) {
      for (const Json& option : schema["anyOf"]) pending.push_back(&option);
    } else {
      found.push_back(schema);
    }
  }
  return found;
}

const SchemaRules::StringLimits* SchemaRules::limits(const Json& plain) const {
  return plain.contains("const") ? &strings_.at(plain["const"]) : nullptr;
}

Json SchemaRules::limited_string(StringLimits limits) {
  const std::string name = reserve_definition();
  const std::string rule = std::string(kRulePrefix) + name;
  definitions_[name] = {{"const", rule}};
  strings_[rule] = std::move(limits);
  return {{"$ref", std::string(kDefinitions) + name}};
}

// xgrammar drops digits from the names of rules, so the number is written in letters.
std::string SchemaRules::reserve_definition() {
  std::string name = std::to_string(definitions_.size());
  for (char& digit : name) digit += 'a' - '0';
  definitions_[name] = Json::object();
  return name;
}

std::string SchemaRules::define(Json plain) {
  const std::string name = reserve_definition();
  definitions_[name] = std::move(plain);
  return std::string(kDefinitions) + name;
}

std::string SchemaRules::add_rule(Json plain) {
  const std::string reference = define(std::move(plain));
  entries_.push_back({{"$ref", reference}});
  return std::string(kRulePrefix) + reference.substr(kDefinitions.size());
}

// The grammar of a string with the format, less its quotes. All its rules' names start with root.
std::string SchemaRules::format_rule(const std::string& format) {
  std::string name = "format_" + format;
  if (formats_.contains(format)) return name;
  const Json schema = {{"type", "string"}, {"format", format}};
  std::string& rules = formats_[format];
  std::istringstream lines(schema_to_ebnf(schema.dump(), spacing_));
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("root")) continue;
    if (line.starts_with("root ::=")) replace_all(line, R"("\"")", "");
    replace_all(line, "root", name);
    rules += line + '\n';
  }
  return name;
}

std::string SchemaRules::ebnf() const {
  std::string text;
  for (const auto& format : formats_) text += format.second;
  if (entries_.empty()) return text;
  const Json schema = {{"anyOf", entries_}, {"$defs", definitions_}};
  std::istringstream lines(schema_to_ebnf(schema.dump(), spacing_));
  for (std::string line; std::getline(lines, line);) {
    const std::string name = line.substr(0, line.find(' '));
    const auto limited = strings_.find(name);
    if (limited != strings_.end()) line = name + " ::= " + json_string(limited->second);
    if (name == "basic_escape") line = kEscapeRules;
    if (name != "root") text += line + '\n';
  }
  return text;
}

}  // namespace strait::grammar
