#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "base/token_filter.h"
#include "text/constraints.h"
#include "text/tools.h"

namespace strait {

// All that limits the tokens of the replies to one prompt.
struct ReplyRules {
  enum class Reasoning : uint8_t {
    kNone,      // the reply starts with its answer
    kOpen,      // the prompt ends inside a think block
    kOptional,  // the model may open a think block with its first token
  };

  const Constraints& constraints;
  const ToolUse& tool_use;
  ToolFormat tool_format = ToolFormat::kNone;
  Reasoning reasoning = Reasoning::kNone;
  // The model's own end tokens, with the request's stop tokens. Not empty, even with ignore_eos.
  std::vector<int32_t> end_tokens;
};

// Whether any call must fit a grammar: calls are forced, or a tool that may be called is `strict`.
inline bool constrains_calls(const ToolUse& tool_use) {
  if (tool_use.choice != ToolUse::Choice::kAuto) return tool_use.choice != ToolUse::Choice::kNone;
  return std::ranges::any_of(tool_use.tools, [](const Json& tool) {
    return tool.at("function").value("strict", Json()) == true;
  });
}

// Makes the filter of one reply. Any thread may call it, for as long as its factory lives.
using FilterMaker = std::function<std::unique_ptr<TokenFilter>()>;

// The engine knows only this interface, so that it builds without the grammar library.
class FilterFactory {
 public:
  virtual ~FilterFactory() = default;

  // Compiles on the caller's thread; any number may call at once. The result is empty if the rules
  // restrict nothing. Throws a Refusal if they are invalid or cannot be enforced.
  virtual FilterMaker compile(const ReplyRules& rules) const = 0;
};

}  // namespace strait
