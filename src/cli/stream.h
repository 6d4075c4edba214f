#pragma once

#include <csignal>
#include <optional>
#include <string>

#include "cli/reply_options.h"
#include "engine/service.h"

namespace strait {

Query make_query(Prompt prompt, const ReplyOptions& options);
// With the system message, if there is one, and no other.
Conversation begin_conversation(const std::optional<std::string>& system,
                                const ReplyOptions& options);
void add_message(Conversation& conversation, std::string_view role, std::string_view content);

struct StreamOptions {
  bool defuse_answer = true;  // reasoning always is
  const volatile std::sig_atomic_t* interrupted = nullptr;
};

struct StreamedReply {
  std::string reasoning;
  std::string answer;
  std::optional<event::Finished::Reason> reason;  // empty after an interruption
  int tokens = 0;
  int prompt_tokens = 0;
  int cached_tokens = 0;       // among them
  double prefill_seconds = 0;  // up to the first token
  double decode_seconds = 0;   // from there to the last
};

// Runs a query for one reply and prints it as it comes: the answer on standard output, and the
// reasoning on standard error.
StreamedReply stream_reply(Service& service, const Query& query, const StreamOptions& options);

}  // namespace strait
