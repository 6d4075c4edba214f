#pragma once

#include <string>

#include "text/tokenizer.h"
#include "text/tools.h"

namespace strait::grammar {

inline constexpr std::string_view kCallOpen = "<tool_call>";
inline constexpr std::string_view kCallClose = "</tool_call>";

// The EBNF of a reply that is only calls, written as the chat templates write them. Throws a
// Refusal that names the tool at fault.
std::string call_grammar(const ToolUse& tool_use, ToolFormat format, const Tokenizer& tokenizer);

// The EBNF of what follows kCallOpen where the model chooses to call. It binds the arguments of
// `strict` tools only.
std::string chosen_call_grammar(const ToolUse& tool_use, ToolFormat format,
                                const Tokenizer& tokenizer);

}  // namespace strait::grammar
