#pragma once

#include "text/chat_template.h"
#include "text/conversation.h"
#include "text/jinja/value.h"

namespace strait {

// Sets what the object `given` states over `variables`. Fails on a name that is not a caller's to
// set.
void add_variables(const ChatTemplate& chat_template, const Json& given, jinja::Dict& variables);

// Sets the conversation's choice of thinking and effort, and then its own variables.
void add_conversation_variables(const ChatTemplate& chat_template, const Conversation& conversation,
                                jinja::Dict& variables);

}  // namespace strait
