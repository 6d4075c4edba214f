#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "text/marked_text.h"

namespace strait {

// What is known of a prompt beside its text.
struct PromptShape {
  std::string_view user_header, assistant_header, turn_end;  // as in TemplateTraits
  std::string_view system_text;
  bool offers_tools = false;
  // The next request may well add a tool's result to this query, and not a new query.
  bool in_tool_loop = false;
  // A new query takes the think blocks out of the replies before it.
  bool drops_reasoning = false;
  // Assistant turns since the last query, with the one that is asked for.
  size_t replies_to_query = 0;
};

// The byte offsets, rising, at which later prompts are likely to part from this one.
std::vector<size_t> find_fork_offsets(const MarkedText& prompt, const PromptShape& shape);

}  // namespace strait
