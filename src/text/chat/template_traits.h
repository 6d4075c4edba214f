#pragma once

#include <string>

#include "text/chat_template.h"
#include "text/jinja/value.h"
#include "text/tools.h"

namespace strait {

// How a template writes a conversation, learnt by rendering a few tiny ones.
struct TemplateTraits {
  // Empty if the template does not show them.
  std::string user_header;       // <|im_start|>user\n
  std::string assistant_header;  // <|im_start|>assistant\n
  std::string turn_end;          // <|im_end|>\n

  ToolFormat tool_format = ToolFormat::kNone;
  bool takes_late_system = false;
  // Of earlier turns.
  bool drops_calls = false;
  bool drops_results = false;
};

TemplateTraits probe_template(const ChatTemplate& chat_template, const jinja::Dict& variables);

// Whether, with these variables, a reply keeps its think block once a new query follows it.
bool preserves_reasoning(const ChatTemplate& chat_template, jinja::Dict variables);

}  // namespace strait
