#pragma once

#include "server/api/field.h"

namespace strait::server {

// All that bears on the prompt of a request in OpenAI's chat form: messages, tools, the effort and
// the template's options.
Conversation read_chat(Body& body);

}  // namespace strait::server
