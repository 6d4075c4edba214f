#include "cli/serve.h"

#include <algorithm>
#include <cstdlib>

#include "cli/console.h"
#include "cli/help.h"
#include "cli/options.h"
#include "cli/served_model.h"

namespace strait {
namespace {

constexpr double kMostSeconds = 86400;

void describe_server(CLI::App& command, server::Settings& server) {
  command.option_defaults()->group("Server");
  command.add_option("--host", server.host, "Default: 127.0.0.1; 0.0.0.0 or :: is every address");
  add_number(command, "--port", server.port, 0, 65535, "Default: 8000; 0 takes a free one");
  add_words(command, "--api-key", server.api_keys, "Default: VLLM_API_KEY, or none");
  add_words(command, "--allowed-origins", server.allowed_origins, "Web pages that may call");
  command.add_flag("--allow-credentials,!--no-allow-credentials", server.allow_credentials,
                   "Lets those pages send cookies");
  add_words(command, "--allowed-hosts", server.allowed_hosts, "Names that a proxy passes on");
  command.add_flag("!--disable-log-requests,--no-disable-log-requests", server.log_requests,
                   "Whether to leave out the line for each request");

  command.option_defaults()->group("Limits");
  add_number(command, "--max-connections", server.max_connections, 1, kMostRows, "Default: 10000");
  add_number(command, "--max-body-size", server.max_body_bytes, 1, 1 << 30, "Bytes. Default: 32M")
      ->transform(expand_suffix);
  add_amount(command, "--client-timeout", server.client_timeout_seconds, kMostSeconds,
             "Seconds to wait for a client to send or read. Default: 60");
  add_amount(command, "--stream-keep-alive", server.keep_alive_seconds, kMostSeconds,
             "Seconds of silence after which a stream shows life. Default: 5");
}

void settle_keys(std::vector<std::string>& keys) {
  const char* const from_environment = std::getenv("VLLM_API_KEY");
  const char* const source = keys.empty() ? "VLLM_API_KEY" : "--api-key";
  if (keys.empty() && from_environment != nullptr) keys.emplace_back(from_environment);
  const auto refuse = [&](std::string_view fault) {
    throw UsageError(fmt::format("{} {}", source, fault), "strait serve");
  };
  for (const std::string& key : keys) {
    if (key.empty()) refuse("is empty, which would leave the server open");
    if (key.starts_with(' ') || key.ends_with(' ') ||
        std::ranges::any_of(key, [](unsigned char byte) { return byte < ' '; })) {
      refuse("has a line end or an outer space, which no client can send");
    }
  }
}

void serve(std::span<const std::string> words, const EngineHook& hook) {
  LaunchArguments arguments;
  server::Settings settings{.log = print_log};
  CLI::App command(
      "Serves the APIs of OpenAI and Anthropic, and a chat page. It also takes the flags of vllm "
      "serve.",
      "strait serve");
  add_examples(command, {"strait serve ORG/MODEL     # then open http://localhost:8000",
                         "VLLM_API_KEY=secret strait serve ORG/MODEL --host 0.0.0.0",
                         "strait serve ORG/MODEL --max-model-len 32k --kv-cache-dtype fp8"});
  command.option_defaults()->take_last();
  describe_server(command, settings);
  if (!read_launch_flags(command, words, arguments)) return;
  settle_keys(settings.api_keys);

  print_notices(arguments.notices);
  server::Server server(std::move(settings));  // first, so that a busy port costs no download
  with_served_model(arguments, hook,
                    [&](const server::ServedModel& model, const Limits&) { server.serve(model); });
}

}  // namespace

int serve_main(int argc, char** argv, const EngineHook& hook) {
  return run_reporting([&] {
    serve(std::vector<std::string>(argv + 1, argv + argc), hook);
    return 0;
  });
}

}  // namespace strait
