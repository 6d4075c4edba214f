#include <unistd.h>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/stream.h"
#include "engine/prepared_query.h"

namespace strait {
namespace {

std::string read_prompt(const GenerateArguments& arguments) {
  if (arguments.prompt) return *arguments.prompt;
  if (isatty(STDIN_FILENO) != 0) fail("there is no prompt; give --prompt, or pipe one in");
  std::string prompt = read_text("-", kMaxPromptBytes);
  if (prompt.ends_with('\n')) prompt.pop_back();  // as echo and editors add
  return prompt;
}

Prompt make_prompt(const TextModel& model, const GenerateArguments& arguments, std::string text) {
  if (arguments.raw) return TextPrompt{std::move(text)};
  if (!arguments.system && !model.has_chat_template()) {
    // A chat model that has lost its template looks like a base model.
    print_dim("[the model has no chat template, so the text is continued as with --raw]\n");
    return TextPrompt{std::move(text)};
  }
  Conversation conversation = begin_conversation(arguments.system, arguments.reply);
  add_message(conversation, "user", text);
  return conversation;
}

}  // namespace

int run_generate(const GenerateArguments& arguments) {
  std::string prompt = read_prompt(arguments);
  if (prompt.empty()) fail("the prompt is empty; give --prompt, or pipe one in");
  const ModelFiles files = open_model(arguments.model, arguments.engine);
  const TextModel model(files, {.greedy_by_default = true});
  const Query query = make_query(make_prompt(model, arguments, std::move(prompt)), arguments.reply);
  Schedule schedule = prepare_schedule(files.config, files.tensors.get(), arguments.engine);
  const int context = schedule.options.limits.context;
  prepare_query(query, model, schedule);  // so that a refusal shows before the weights load

  Engine engine(std::move(schedule), files.weights(), arguments.engine);
  Service service(model, engine, /*max_waiting=*/1);
  const StreamedReply reply =
      stream_reply(service, query, {.defuse_answer = isatty(STDOUT_FILENO) != 0});
  if (reply.reason == event::Finished::Reason::kContextFull) {
    print_error(fmt::format(
        "the reply was cut off, since the context of {} tokens is full; shorten the prompt, or "
        "raise --max-model-len if the model allows",
        context));
  }
  return 0;
}

}  // namespace strait
