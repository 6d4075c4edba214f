#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

// All of Strait's use of xgrammar. Whatever it cannot parse, or would ignore, is an Error.
namespace strait::grammar {

// A grammar's last rule may end with this, for the sake of a counted class that must be followed
// by a character. That NUL then stands for the end of the text, and no token that has one is
// allowed.
inline constexpr std::string_view kEndMark = R"( "\u0000" # the end)";

// One reply's place in a grammar.
class Matcher {
 public:
  virtual ~Matcher() = default;

  // The mask of the tokens that continue the text, valid until the next call. It has no special
  // token, and ends with the tokenizer's vocabulary.
  virtual std::span<const uint32_t> next_tokens() = 0;
  // False, with nothing changed, if the token does not continue the text.
  virtual bool accept(int32_t token) = 0;
  // Takes back so many accepted tokens. Throws if an earlier call ran out of time.
  virtual void roll_back(int tokens) = 0;
  // Whether the text may end here.
  virtual bool complete() const = 0;
};

// Immutable, so replies on any thread share one.
class CompiledGrammar {
 public:
  virtual ~CompiledGrammar() = default;

  virtual std::unique_ptr<Matcher> start() const = 0;
  virtual size_t bytes() const = 0;
};

// Works out which tokens each state of a grammar allows. Any number of threads may use it.
class Compiler {
 public:
  // It keeps up to `cache_bytes` of that work, since most grammars share many of their rules.
  Compiler(const Tokenizer& tokenizer, size_t cache_bytes);
  ~Compiler();

  // The grammar of the texts that any of the EBNF `alternatives` matches.
  std::shared_ptr<const CompiledGrammar> compile(std::span<const std::string> alternatives) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Fails unless `ebnf` is a valid grammar. Needs no vocabulary, so it is quick.
void validate_ebnf(const std::string& ebnf);
// Whether the grammar matches each of the texts. That is quick too.
std::vector<bool> matches_each(const std::string& ebnf, std::span<const std::string> texts);

enum class Spacing : uint8_t {
  kFree,      // a bounded run of blanks around each punctuation mark
  kTemplate,  // ", " and ": ", as a chat template's tojson writes
};

// One rule a line. The rule of "#/$defs/NAME" is defs_NAME if NAME is all letters.
std::string schema_to_ebnf(const std::string& schema, Spacing spacing);

}  // namespace strait::grammar
