#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace strait {

// The form that an answer must have. Reasoning before it stays free.
struct AnswerFormat {
  enum class Kind : uint8_t { kFree, kJsonObject, kJsonSchema, kRegex, kChoice, kGrammar };

  Kind kind = Kind::kFree;
  std::string source;                // the schema's JSON text, the regex or the EBNF grammar
  std::vector<std::string> choices;  // for kChoice
  std::string field;                 // where the request states it, for errors
};

// What a caller demands of a reply's tokens, beside its choice of tools.
struct Constraints {
  AnswerFormat format;
  std::optional<int> thinking_budget;  // tokens of reasoning after which </think> is forced
  std::vector<std::string> bad_words;
  std::vector<int32_t> allowed_tokens;  // empty allows all
};

}  // namespace strait
