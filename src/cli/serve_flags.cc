#include "cli/serve_flags.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "cli/console.h"
#include "cli/options.h"

namespace strait {
namespace {

constexpr double kMostSeconds = 86400;
constexpr std::string_view kListType = "TEXT ...";

void add_words(CLI::App& command, const std::string& name, std::vector<std::string>& target,
               const std::string& help) {
  command
      .add_option_function<std::string>(
          name, [&target](const std::string& word) { target.push_back(word); }, help)
      ->trigger_on_parse()
      ->type_name(std::string(kListType));
}

void add_variable(CLI::App& command, const std::string& name, const char* variable) {
  command.add_option_function<std::string>(
      name, [variable](const std::string& value) { setenv(variable, value.c_str(), 1); },
      fmt::format("Sets {}", variable));
}

void describe_server(CLI::App& command, ServeArguments& arguments) {
  server::Settings& server = arguments.server;
  command.option_defaults()->group("Server");
  command.add_option("--host", server.host, "Default: 127.0.0.1; 0.0.0.0 or :: is every address");
  add_number(command, "--port", server.port, 0, 65535, "Default: 8000; 0 takes a free one");
  add_words(command, "--served-model-name", arguments.names, "Default: MODEL");
  add_words(command, "--api-key", server.api_keys, "Default: VLLM_API_KEY, or none");
  add_words(command, "--allowed-origins", server.allowed_origins, "Web pages that may call");
  command.add_flag("--allow-credentials,!--no-allow-credentials", server.allow_credentials,
                   "Lets those pages send cookies");
  add_words(command, "--allowed-hosts", server.allowed_hosts, "Names that a proxy passes on");
  command.add_flag("!--disable-log-requests,--no-disable-log-requests", server.log_requests,
                   "Whether to leave out the line for each request");
  command.add_option("--config", "A YAML file of flags; the command line wins")->type_name("FILE");

  command.option_defaults()->group("Limits");
  add_number(command, "--max-connections", server.max_connections, 1, kMostRows, "Default: 10000");
  add_number(command, "--max-body-size", server.max_body_bytes, 1, 1 << 30, "Bytes. Default: 32M")
      ->transform(expand_suffix);
  add_amount(command, "--client-timeout", server.client_timeout_seconds, kMostSeconds,
             "Seconds to wait for a client to send or read. Default: 60");
  add_amount(command, "--stream-keep-alive", server.keep_alive_seconds, kMostSeconds,
             "Seconds of silence after which a stream shows life. Default: 5");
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

void settle_keys(std::vector<std::string>& keys) {
  const char* const from_environment = std::getenv("VLLM_API_KEY");
  const char* const source = keys.empty() ? "VLLM_API_KEY" : "--api-key";
  if (keys.empty() && from_environment != nullptr) keys.emplace_back(from_environment);
  for (const std::string& key : keys) {
    if (key.empty()) fail("{} is empty, which would leave the server open", source);
    if (key.starts_with(' ') || key.ends_with(' ') ||
        std::ranges::any_of(key, [](unsigned char byte) { return byte < ' '; })) {
      fail("{} has a line end or an outer space, which no client can send", source);
    }
  }
}

}  // namespace

std::optional<ServeArguments> read_serve_flags(std::span<const std::string> words) {
  ServeArguments arguments;
  CLI::App command(
      "Serves the APIs of OpenAI and Anthropic. It also takes the flags of vllm serve.",
      "strait serve");
  command.option_defaults()->take_last();
  describe_server(command, arguments);
  add_load_options(command, arguments);
  add_variable(command, "--download-dir", "HF_HUB_CACHE");
  add_variable(command, "--hf-token", "HF_TOKEN");

  Translation line = translate(read_launch_line(words, list_flags(command)));
  try {
    command.parse(to_words(line.flags));
  } catch (const CLI::Success&) {
    print_out(command.help());
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw Error(error.what());
  }

  arguments.notices = std::move(line.notices);
  arguments.claims = std::move(line.claims);
  if (arguments.claims.tokenizer == arguments.model.name) arguments.claims.tokenizer.clear();
  if (arguments.names.empty()) arguments.names.push_back(arguments.model.name);
  settle_keys(arguments.server.api_keys);
  return arguments;
}

}  // namespace strait
