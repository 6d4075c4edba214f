#pragma once

#include <csignal>

#include "engine/engine.h"
#include "engine/text_model.h"

namespace strait {

struct StreamOptions {
  bool defuse_answer = true;  // reasoning always is
  const volatile std::sig_atomic_t* interrupted = nullptr;
};

struct StreamedReply {
  ReplyText text;
  Finish finish = Finish::kNotYet;  // so it stays after a stop string or an interruption
  int tokens = 0;
  int64_t prefill_rows = 0;
  int64_t reused_tokens = 0;
  double prefill_seconds = 0;  // up to the first token
  double decode_seconds = 0;   // from there to the last
};

// Runs one request and prints it as it comes: the answer on standard output, and the reasoning on
// standard error. The engine is idle afterwards.
StreamedReply stream_reply(Engine& engine, TextRequest request, const StreamOptions& options);

}  // namespace strait
