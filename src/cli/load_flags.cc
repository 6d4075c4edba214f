#include "cli/load_flags.h"

#include <algorithm>

#include "base/error.h"
#include "cli/options.h"

namespace strait {
namespace {

void describe_replies(CLI::App& command, TextOptions& text) {
  command.option_defaults()->group("Replies");
  command.add_option("--chat-template", text.chat_template, "A file, or the template itself");
  command
      .add_option("--default-chat-template-kwargs", text.template_variables,
                  "Variables of the template; a request's own win")
      ->type_name("JSON");
  command.add_option("--generation-config", text.generation_config,
                     "Sampling defaults: auto (the model's), vllm (none) or a folder");
  command.add_option("--override-generation-config", text.generation_overrides, "Changes to those")
      ->type_name("JSON");
  add_number(command, "--seed", text.seed, 0, INT64_MAX, "Of requests that have none");
}

void describe_engine(CLI::App& command, LoadArguments& arguments) {
  EngineOptions& engine = arguments.engine;
  add_model_options(command, arguments.model, engine);
  command.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching", engine.prefix_caching,
                   "Default: on");
  add_number(command, "--max-saved-states", engine.max_saved_states, 1, kMostSequences,
             "Recurrent states that the prefix cache keeps");
  add_amount(command, "--prefix-cache-gib", engine.prefix_cache_gib, 1 << 20,
             "Memory for pages that only the prefix cache holds");
}

}  // namespace

void add_load_options(CLI::App& command, LoadArguments& arguments) {
  add_number(command, "--max-num-queued-reqs", arguments.max_waiting, 1, kMostRows,
             "Replies that may wait. Default: 4096");
  describe_replies(command, arguments.text);
  describe_engine(command, arguments);
}

LoadArguments read_load_flags(const std::string& model, std::vector<std::string> words) {
  LoadArguments arguments;
  arguments.model.name = model;
  CLI::App command;
  command.set_help_flag();
  command.option_defaults()->take_last();
  add_load_options(command, arguments);
  command.remove_option(command.get_option("MODEL"));  // or a stray word would replace the model
  std::ranges::reverse(words);                         // as CLI11 takes them
  try {
    command.parse(words);
  } catch (const CLI::ParseError& error) {
    fail("{}; give the flags for the model, engine and replies that `strait serve --help` lists",
         error.what());
  }
  return arguments;
}

}  // namespace strait
