#include "cli/stream.h"

#include <chrono>
#include <utility>

#include "cli/console.h"

namespace strait {
namespace {

class ReplyPrinter {
 public:
  explicit ReplyPrinter(bool defuse_answer) : defuse_answer_(defuse_answer) {}

  void print(const ReplyText& piece) {
    if (!piece.reasoning.empty()) {
      print_dim((all_.reasoning.empty() ? "[thinking]\n" : "") + piece.reasoning);
      all_.reasoning += piece.reasoning;
    }
    if (!piece.answer.empty()) {
      close_reasoning();
      print_out(defuse_answer_ ? defuse_controls(piece.answer) : piece.answer);
      all_.answer += piece.answer;
    }
  }

  ReplyText finish() && {
    close_reasoning();
    if (!all_.answer.ends_with('\n')) print_out("\n");
    return std::move(all_);
  }

 private:
  void close_reasoning() const {
    if (!all_.reasoning.empty() && all_.answer.empty()) print_dim("\n[end of thinking]\n");
  }

  bool defuse_answer_;
  ReplyText all_;
};

}  // namespace

StreamedReply stream_reply(Engine& engine, TextRequest request, const StreamOptions& options) {
  const auto start = std::chrono::steady_clock::now();
  const SchedulerCounts before = engine.scheduler().counts();
  const RequestId id = engine.add(std::move(request.request));
  Reply& reply = request.reply;
  ReplyPrinter printer(options.defuse_answer);
  StreamedReply streamed;
  while (!engine.idle()) {
    for (const TokenEvent& event : engine.step()) {
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      if (++streamed.tokens == 1) streamed.prefill_seconds = elapsed.count();
      streamed.decode_seconds = elapsed.count() - streamed.prefill_seconds;
      printer.print(reply.push(event));
      if (reply.stopped()) break;
      streamed.finish = event.finish;
    }
    if (reply.stopped() || (options.interrupted != nullptr && *options.interrupted != 0)) {
      engine.cancel(id);
    }
  }
  printer.print(reply.finish());
  streamed.text = std::move(printer).finish();
  streamed.prefill_rows = engine.scheduler().counts().prefill_rows - before.prefill_rows;
  streamed.reused_tokens = engine.scheduler().counts().cached_tokens - before.cached_tokens;
  return streamed;
}

}  // namespace strait
