#pragma once

#include <memory>
#include <string>

#include "server/api/choices_writer.h"

namespace strait::server {

struct ChatShape {
  bool reasoning = true;  // is shown
  std::string echo;       // comes before each answer
};

std::unique_ptr<ReplyWriter> make_chat_writer(ReplyShape shape, ChatShape chat, const Query& query,
                                              const ApiContext& context);

// With `echo`, each choice's text and logprobs start with its prompt's.
std::unique_ptr<ReplyWriter> make_completion_writer(ReplyShape shape, bool echo, const Query& query,
                                                    const ApiContext& context);

}  // namespace strait::server
