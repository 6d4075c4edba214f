#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/compiler.h"
#include "text/grammar/ebnf.h"
#include "text/tools.h"

namespace strait::grammar {

// Turns JSON schemas into the rules of one EBNF grammar. xgrammar does that, but it passes over
// some keywords and combinations in silence, so each schema is first rewritten into a plain form
// that it enforces in full: one of `$ref`, `anyOf`, `enum` or a single `type` with its own
// keywords.
class SchemaRules {
 public:
  // What becomes of a keyword that cannot be enforced.
  enum class Unsupported : uint8_t { kRefuse, kSkip };

  // In plain form, a string with limits is a `const` that stands in for it, whose rule is replaced.
  struct StringLimits {
    std::string expression;  // of its pattern or format, if it has one
    int64_t min_length = 0;
    int64_t max_length = -1;
  };

  explicit SchemaRules(Spacing spacing) : spacing_(spacing) {}

  // The plain form of a whole schema. An Error names the JSON pointer of the fault.
  Json simplify(const Json& schema, Unsupported unsupported);
  // The plain schemas other than `$ref` and `anyOf` of which a value must match one.
  std::vector<Json> alternatives(const Json& plain) const;
  // Null unless the plain schema is a string with limits.
  const StringLimits* limits(const Json& plain) const;

  // The name of a rule that matches the JSON text of a plain schema's values.
  std::string add_rule(Json plain);
  // All those rules. None is called root.
  std::string ebnf() const;

 private:
  friend class SchemaSimplifier;

  static constexpr std::string_view kDefinitions = "#/$defs/";

  std::string reserve_definition();
  // These two return a `$ref` and a rule's name.
  std::string define(Json plain);
  std::string format_rule(const std::string& format);
  Json limited_string(StringLimits limits);

  Spacing spacing_;
  SizeBudget budget_;
  std::map<std::string, Json> definitions_;
  Json entries_ = Json::array();  // a reference to each definition that add_rule made
  std::map<std::string, StringLimits> strings_;  // by the name of their rule
  std::map<std::string, std::string> formats_;   // the rules of each format in use
};

}  // namespace strait::grammar
