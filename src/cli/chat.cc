#include <csignal>
#include <utility>

#include "base/refusal.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/line_reader.h"
#include "cli/report.h"
#include "cli/stream.h"
#include "engine/prepared_query.h"

namespace strait {
namespace {

using Reason = event::Finished::Reason;

// A turn that was stopped may not have left the queue when the next one comes.
constexpr int kMostWaiting = INT32_MAX;

volatile std::sig_atomic_t interrupted = 0;

// Without SA_RESTART, so that Ctrl-C also ends the wait for a line.
void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = 1; };
  sigaction(SIGINT, &action, nullptr);
}

std::string describe_rates(const StreamedReply& reply) {
  std::string text = fmt::format("[{} tokens", reply.tokens);
  if (reply.tokens > 1) {
    text += fmt::format(", {:.1f} tok/s", (reply.tokens - 1) / reply.decode_seconds);
  }
  return text + fmt::format("; prompt: {} new and {} cached, {:.2f} s]\n",
                            reply.prompt_tokens - reply.cached_tokens, reply.cached_tokens,
                            reply.prefill_seconds);
}

class Chat {
 public:
  Chat(const TextModel& model, Engine& engine, const ChatArguments& arguments)
      : model_(model),
        arguments_(arguments),
        context_(engine.schedule().options.limits.context),
        service_(model, engine, kMostWaiting) {
    clear();
  }

  void clear() { conversation_ = begin_conversation(arguments_.system, arguments_.reply); }

  // False if the message is refused. The conversation is then as it was.
  bool say(std::string_view message) {
    interrupted = 0;
    Conversation turn = conversation_;
    add_message(turn, "user", message);
    StreamedReply reply;
    try {
      reply =
          stream_reply(service_, make_query(turn, arguments_.reply), {.interrupted = &interrupted});
    } catch (const Error& error) {
      if (service_.fault()) throw;
      print_error(explain(error, turn));
      return false;
    }

    if (reply.tokens == 0) {
      print_dim("[stopped before the reply began; the message is left out]\n");
      return true;
    }
    report(reply);
    add_message(turn, "assistant", reply.answer);
    if (!reply.reasoning.empty()) turn.messages.back()["reasoning_content"] = reply.reasoning;
    conversation_ = std::move(turn);
    return true;
  }

 private:
  std::string explain(const Error& error, const Conversation& turn) const {
    const auto* refusal = dynamic_cast<const Refusal*>(&error);
    if (refusal == nullptr || refusal->kind() != Refusal::Kind::kPromptTooLong) return error.what();
    return fmt::format(
        "the message is too long: with it the chat has {} tokens and the context holds {}; send a "
        "shorter one, or /clear to start afresh",
        model_.encode(turn).ids.size(), context_);
  }

  void report(const StreamedReply& reply) const {
    if (reply.reason == Reason::kContextFull) {
      print_error(fmt::format(
          "the reply was cut off, since the context of {} tokens is full; /clear starts afresh",
          context_));
    }
    if (reply.reason == Reason::kMaxTokens) print_dim("[cut off by --max-tokens] ");
    if (!reply.reason) print_dim("[stopped] ");
    print_dim(describe_rates(reply));
  }

  const TextModel& model_;
  const ChatArguments& arguments_;
  int context_;
  Service service_;
  Conversation conversation_;
};

}  // namespace

int run_chat(ChatArguments arguments) {
  arguments.engine.prefix_caching = true;
  const ModelFiles files = open_model(arguments.model, arguments.engine);
  const TextModel model(files, {.greedy_by_default = true});
  Schedule schedule = prepare_schedule(files.config, files.tensors.get(), arguments.engine);
  // A trial turn, so that a bad option or template shows before the weights load.
  Conversation trial = begin_conversation(arguments.system, arguments.reply);
  add_message(trial, "user", "");
  prepare_query(make_query(trial, arguments.reply), model, schedule);
  Engine engine(std::move(schedule), files.weights(), arguments.engine);

  LineReader reader;
  if (reader.interactive()) {
    catch_interrupts();
    const ScheduleOptions& options = engine.schedule().options;
    print_dim(
        fmt::format("{} on {}, with a context of {} tokens\n"
                    "Ctrl-C stops a reply, /clear starts afresh and Ctrl-D leaves.\n\n",
                    arguments.model.name, name_of(options.device), options.limits.context));
  }
  Chat chat(model, engine, arguments);
  while (std::optional<std::string> line = reader.read()) {
    if (*line == "/exit") break;
    if (*line == "/clear") {
      chat.clear();
    } else if (line->find_first_not_of(" \t\n") != std::string::npos) {
      // A script's later lines would be answered as if the refused one had been heard.
      if (!chat.say(*line) && !reader.interactive()) return 1;
      if (reader.interactive()) print_aside("\n");
    }
  }
  return 0;
}

}  // namespace strait
