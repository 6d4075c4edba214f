#include "cli/launch_flags.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "cli/console.h"
#include "cli/options.h"

namespace strait {
namespace {

constexpr std::string_view kListType = "TEXT ...";

void add_variable(CLI::App& command, const std::string& name, const char* variable) {
  command.add_option_function<std::string>(
      name, [variable](const std::string& value) { setenv(variable, value.c_str(), 1); },
      fmt::format("Sets {}", variable));
}

KnownFlags list_flags(const CLI::App& command) {
  KnownFlags known = vllm_flags();
  known["--model"] = Arity::kOne;
  for (const CLI::Option* option : command.get_options()) {
    Arity arity = option->get_items_expected_max() == 0 ? Arity::kNone : Arity::kOne;
    if (option->get_type_name() == kListType) arity = Arity::kMany;
    for (const std::string& name : option->get_lnames()) known["--" + name] = arity;
  }
  return known;
}

// As CLI11 takes them: one value a flag, and in reverse.
std::vector<std::string> to_words(const std::vector<Flag>& flags) {
  std::vector<std::string> words;
  for (const Flag& flag : flags) {
    if (flag.name == "--model") {
      words.push_back(flag.values.front());
    } else if (flag.values.empty()) {
      words.push_back(flag.name);
    } else {
      for (const std::string& value : flag.values) words.insert(words.end(), {flag.name, value});
    }
  }
  std::ranges::reverse(words);
  return words;
}

}  // namespace

void add_words(CLI::App& command, const std::string& name, std::vector<std::string>& target,
               const std::string& help) {
  command
      .add_option_function<std::string>(
          name, [&target](const std::string& word) { target.push_back(word); }, help)
      ->trigger_on_parse()
      ->type_name(std::string(kListType));
}

bool read_launch_flags(CLI::App& command, std::span<const std::string> words,
                       LaunchArguments& arguments) {
  add_load_options(command, arguments);
  add_words(command, "--served-model-name", arguments.names, "Default: MODEL");
  add_variable(command, "--download-dir", "HF_HUB_CACHE");
  add_variable(command, "--hf-token", "HF_TOKEN");
  command.add_option("--config", "A YAML file of flags; the command line wins")->type_name("FILE");

  Translation line;
  try {
    line = translate(read_launch_line(words, list_flags(command)));
    command.parse(to_words(line.flags));
  } catch (const CLI::Success&) {
    print_out(command.help());
    return false;
  } catch (const std::runtime_error& error) {  // CLI11's, or an Error
    throw UsageError(error.what(), command.get_name());
  }

  std::ranges::move(line.notices, std::back_inserter(arguments.notices));
  arguments.claims = std::move(line.claims);
  if (arguments.claims.tokenizer == arguments.model.name) arguments.claims.tokenizer.clear();
  if (arguments.names.empty()) arguments.names.push_back(arguments.model.name);
  return true;
}

}  // namespace strait
