#include "cli/stream.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "cli/console.h"

namespace strait {
namespace {

using Clock = std::chrono::steady_clock;

class Doorbell {
 public:
  void ring() {
    const std::scoped_lock lock(mutex_);
    rung_ = true;
    ringing_.notify_one();
  }

  // Gives up after a moment, since a signal handler cannot ring.
  void wait() {
    std::unique_lock lock(mutex_);
    ringing_.wait_for(lock, std::chrono::milliseconds(20), [&] { return rung_; });
    rung_ = false;
  }

 private:
  std::mutex mutex_;
  std::condition_variable ringing_;
  bool rung_ = false;
};

class ReplyPrinter {
 public:
  explicit ReplyPrinter(bool defuse_answer) : defuse_answer_(defuse_answer) {}

  void operator()(const event::Started& started) {
    reply_.prompt_tokens = static_cast<int>(started.prompt->size());
    reply_.cached_tokens = started.cached_tokens;
  }

  void operator()(const event::Token& /*token*/) {
    const std::chrono::duration<double> elapsed = Clock::now() - start_;
    if (++reply_.tokens == 1) reply_.prefill_seconds = elapsed.count();
    reply_.decode_seconds = elapsed.count() - reply_.prefill_seconds;
  }

  // Without tools there are no calls.
  void operator()(const ReplyPiece& piece) {
    if (piece.kind == ReplyPiece::Kind::kReasoning) {
      print_dim((reply_.reasoning.empty() ? "[thinking]\n" : "") + piece.text);
      reply_.reasoning += piece.text;
    } else {
      close_reasoning();
      print_out(defuse_answer_ ? defuse_controls(piece.text) : piece.text);
      reply_.answer += piece.text;
    }
  }

  void operator()(const event::Finished& finished) { reply_.reason = finished.reason; }

  StreamedReply finish() && {
    close_reasoning();
    if (!reply_.answer.ends_with('\n')) print_out("\n");
    return std::move(reply_);
  }

 private:
  void close_reasoning() const {
    if (!reply_.reasoning.empty() && reply_.answer.empty()) print_dim("\n[end of thinking]\n");
  }

  bool defuse_answer_;
  Clock::time_point start_ = Clock::now();
  StreamedReply reply_;
};

}  // namespace

Query make_query(Prompt prompt, const ReplyOptions& options) {
  Query query{.generation = options.generation, .seed = options.seed, .stops = options.stops};
  query.prompts.push_back(std::move(prompt));
  return query;
}

Conversation begin_conversation(const std::optional<std::string>& system,
                                const ReplyOptions& options) {
  Conversation conversation{.thinking = options.thinking};
  if (system) add_message(conversation, "system", *system);
  return conversation;
}

void add_message(Conversation& conversation, std::string_view role, std::string_view content) {
  conversation.messages.push_back({{"role", role}, {"content", content}});
}

StreamedReply stream_reply(Service& service, const Query& query, const StreamOptions& options) {
  ReplyPrinter printer(options.defuse_answer);
  Doorbell bell;
  const std::unique_ptr<Generation> generation = service.submit(query, [&] { bell.ring(); });
  while (!generation->done() && (options.interrupted == nullptr || *options.interrupted == 0)) {
    bell.wait();
    for (const Event& event : generation->poll()) std::visit(printer, event.what);
  }
  return std::move(printer).finish();
}

}  // namespace strait
