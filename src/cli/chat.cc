#include <csignal>
#include <utility>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/line_reader.h"
#include "cli/report.h"
#include "cli/stream.h"

namespace strait {
namespace {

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
  return text + fmt::format("; prompt: {} new and {} cached, {:.2f} s]\n", reply.prefill_rows,
                            reply.reused_tokens, reply.prefill_seconds);
}

class Chat {
 public:
  Chat(TextModel& model, Engine& engine, const ChatArguments& arguments)
      : model_(model), engine_(engine), arguments_(arguments) {
    clear();
  }

  void clear() {
    messages_.clear();
    if (arguments_.system) messages_.push_back({"system", *arguments_.system});
  }

  // False if the message is refused. The conversation is then as it was.
  bool say(std::string message) {
    interrupted = 0;
    messages_.push_back({"user", std::move(message)});
    std::optional<TextRequest> turn;
    try {
      turn = next_turn();
    } catch (const Error& refusal) {
      messages_.pop_back();
      print_error(refusal.what());
      return false;
    }

    StreamedReply reply = stream_reply(engine_, std::move(*turn), {.interrupted = &interrupted});
    if (reply.tokens == 0) {
      messages_.pop_back();
      print_dim("[stopped before the reply began; the message is left out]\n");
      return true;
    }
    if (reply.finish == Finish::kContextFull) {
      print_error(fmt::format(
          "the reply was cut off, since the context of {} tokens is full; /clear starts afresh",
          context()));
    }
    if (reply.finish == Finish::kMaxTokens) print_dim("[cut off by --max-tokens] ");
    if (reply.finish == Finish::kNotYet && interrupted != 0) print_dim("[stopped] ");
    print_dim(describe_rates(reply));
    messages_.push_back(
        {"assistant", std::move(reply.text.answer), std::move(reply.text.reasoning)});
    return true;
  }

 private:
  int context() const { return engine_.schedule().options.limits.context; }

  TextRequest next_turn() {
    TextRequest turn = model_.take_turn(messages_, arguments_.reply);
    if (std::ssize(turn.request.prompt) >= context()) {
      fail(
          "the message is too long: with it the chat has {} tokens and the context holds {}; send "
          "a shorter one, or /clear to start afresh",
          turn.request.prompt.size(), context());
    }
    return turn;
  }

  TextModel& model_;
  Engine& engine_;
  const ChatArguments& arguments_;
  std::vector<ChatMessage> messages_;
};

}  // namespace

int run_chat(ChatArguments arguments) {
  arguments.engine.prefix_caching = true;
  const ModelFiles files = open_model(arguments.model, arguments.engine);
  TextModel model(files);
  // A trial turn, so that a bad option or template shows before the weights load.
  const ChatMessage trial{"user", arguments.system.value_or("")};
  model.answer({&trial, 1}, arguments.reply);
  Engine engine(prepare_schedule(files.config, files.tensors.get(), arguments.engine),
                files.weights(), arguments.engine);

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
      if (!chat.say(std::move(*line)) && !reader.interactive()) return 1;
      if (reader.interactive()) print_aside("\n");
    }
  }
  return 0;
}

}  // namespace strait
