#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "text/chat_template.h"
#include "text/conversation.h"
#include "text/tokenizer.h"

namespace strait {

struct ChatPrompt {
  std::vector<int32_t> ids;
  bool in_reasoning = false;        // it ends inside an open <think>
  bool may_open_reasoning = false;  // the reply may begin with a <think> of its own
  std::string text;                 // if it was asked for
  // Lengths of `ids`, rising, at which later prompts are likely to part from this one.
  std::vector<int> fork_points;
};

// Turns conversations into a model's prompts. It is immutable, and any number of threads may use
// one.
class ChatEncoder {
 public:
  // `default_variables` is an object. Whatever a conversation states wins over it.
  ChatEncoder(Tokenizer tokenizer, ChatTemplate chat_template,
              const Json& default_variables = Json::object());

  ToolFormat tool_format() const;
  // Whether the template or the vocabulary has <think>.
  bool reasons() const;

  // Bends the conversation to what the template accepts, renders it and tokenises it. A control
  // token that the caller spells out stays text. Throws an Error if it cannot be rendered.
  ChatPrompt encode(const Conversation& conversation, bool with_text = false) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace strait
