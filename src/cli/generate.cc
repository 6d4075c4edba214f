#include <unistd.h>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/stream.h"

namespace strait {
namespace {

std::string read_prompt(const GenerateArguments& arguments) {
  if (arguments.prompt) return *arguments.prompt;
  if (isatty(STDIN_FILENO) != 0) fail("there is no prompt; give --prompt, or pipe one in");
  std::string prompt = read_text("-", kMaxPromptBytes);
  if (prompt.ends_with('\n')) prompt.pop_back();  // as echo and editors add
  return prompt;
}

TextRequest make_request(const ModelFiles& files, const GenerateArguments& arguments,
                         const std::string& prompt) {
  TextModel model(files);
  if (arguments.raw) return model.continue_text(prompt, arguments.reply);
  if (!arguments.system && !model.has_chat_template()) {
    // A chat model that has lost its template looks like a base model.
    print_dim("[the model has no chat template, so the text is continued as with --raw]\n");
    return model.continue_text(prompt, arguments.reply);
  }
  std::vector<ChatMessage> messages;
  if (arguments.system) messages.push_back({"system", *arguments.system});
  messages.push_back({"user", prompt});
  return model.answer(messages, arguments.reply);
}

}  // namespace

int run_generate(const GenerateArguments& arguments) {
  const std::string prompt = read_prompt(arguments);
  if (prompt.empty()) fail("the prompt is empty; give --prompt, or pipe one in");
  const ModelFiles files = open_model(arguments.model, arguments.engine);
  TextRequest request = make_request(files, arguments, prompt);
  Schedule schedule = prepare_schedule(files.config, files.tensors.get(), arguments.engine);
  const int context = schedule.options.limits.context;
  check_request(request.request, context, files.config.vocabulary);

  Engine engine(std::move(schedule), files.weights());
  const StreamedReply reply =
      stream_reply(engine, std::move(request), {.defuse_answer = isatty(STDOUT_FILENO) != 0});
  if (reply.finish == Finish::kContextFull) {
    print_error(fmt::format(
        "the reply was cut off, since the context of {} tokens is full; shorten the prompt, or "
        "raise --max-model-len if the model allows",
        context));
  }
  return 0;
}

}  // namespace strait
