#include <string>

#include "base/error.h"
#include "cli/batch.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/help.h"
#include "cli/options.h"
#include "cli/serve.h"

namespace strait {
namespace {

template <class T>
CLI::Option* add_list(CLI::App& command, const std::string& name, std::vector<T>& target,
                      int64_t least, int64_t most, const std::string& help) {
  return add_number(command, name, target, least, most, help)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("INT,...");
}

void add_sampling_options(CLI::App& command, GenerationConfig& sampling) {
  command.option_defaults()->group("Sampling (the model's own values by default)");
  command.add_option("--temperature", sampling.temperature, "0 is greedy");
  add_number(command, "--top-k", sampling.top_k, -1, INT32_MAX, "0 keeps all tokens");
  command.add_option("--top-p", sampling.top_p, "1 keeps all tokens");
  command.add_option("--min-p", sampling.min_p, "0 keeps all tokens");
  command.add_option("--repetition-penalty", sampling.repetition_penalty, "1 is none");
  command.add_option("--presence-penalty", sampling.presence_penalty, "0 is none");
  command.add_option("--frequency-penalty", sampling.frequency_penalty, "0 is none");
}

void add_reply_options(CLI::App& command, ReplyOptions& reply, std::optional<std::string>& system) {
  command.add_option_function<std::string>(
      "--system", [&](const std::string& text) { system = text; }, "The system message");
  command.add_flag("--thinking,!--no-thinking", reply.thinking,
                   "Whether the model reasons first. Default: as its template has it");
  add_number(command, "--max-tokens", reply.generation.max_new_tokens, 1, INT32_MAX,
             "Of a reply, reasoning included");
  command
      .add_option_function<std::string>(
          "--stop", [&](const std::string& text) { reply.stops.push_back(text); },
          "Ends the answer before this text; may be repeated")
      ->trigger_on_parse();
  add_sampling_options(command, reply.generation);
  add_number(command, "--seed", reply.seed, 0, INT64_MAX, "Makes a sampled reply repeatable");
}

void describe(CLI::App& command, ChatArguments& arguments) {
  add_examples(command, {"strait chat",
                         R"(strait chat ORG/MODEL --no-thinking --system "Answer in French.")"});
  add_reply_options(command, arguments.reply, arguments.system);
}

void describe(CLI::App& command, GenerateArguments& arguments) {
  add_examples(command,
               {R"(strait generate ORG/MODEL --prompt "Why is the sky blue?")",
                "strait generate ORG/MODEL-GGUF:Q4_K_M --raw --max-tokens 50 < story.txt"});
  command.add_option_function<std::string>(
      "--prompt", [&](const std::string& text) { arguments.prompt = text; },
      "Default: standard input");
  CLI::Option* raw =
      command.add_flag("--raw", arguments.raw, "Continue the text, without the chat template");
  add_reply_options(command, arguments.reply, arguments.system);
  raw->excludes("--system")->excludes("--thinking");
}

void describe(CLI::App& command, ScoreArguments& arguments) {
  add_examples(command, {"strait score ORG/MODEL --file book.txt --max-model-len 2048",
                         "strait score ORG/MODEL --token-ids 1,2,3 --json"});
  CLI::Option* file =
      command.add_option("--file", arguments.file, "UTF-8 text; - is standard input");
  add_list(command, "--token-ids", arguments.token_ids, 0, INT32_MAX, "Tokens in place of a text")
      ->excludes(file);
  command.add_flag("--json", arguments.json, "Print JSON, with each token's log-probability");
}

void describe(CLI::App& command, InspectArguments& arguments) {
  add_examples(command, {"strait inspect config.json --device cuda --memory 140",
                         "strait inspect ORG/MODEL --tokens 2048 --context 4096 --json"});
  add_number(command, "--tokens", arguments.tokens, 0, kMostRows,
             "Rows of one sequence in the step; 1, the default, is a decode step");
  add_number(command, "--decode-rows", arguments.decode_rows, 0, kMostSequences,
             "More sequences, each decoding one row");
  add_number(command, "--drafts", arguments.drafts, 0, kMaxDrafts,
             "That each decoding sequence checks and proposes");
  add_number(command, "--context", arguments.context, 0, kMostTokens,
             "Tokens that each sequence has cached");
  command.add_option("--memory", arguments.memory_gib, "GiB to fit into, in place of what is free");
  command.add_flag("--json", arguments.json, "Print JSON, with every layer");
}

void describe(CLI::App& command, BenchArguments& arguments) {
  add_examples(command, {"strait bench ORG/MODEL --input-len 512 --output-len 64 --profile",
                         "strait bench config.json --load-format dummy --concurrency 1,16"});
  add_list(command, "--input-len", arguments.input_lengths, 1, kMostTokens,
           "Tokens of each prompt. Default: 512");
  add_number(command, "--output-len", arguments.output_length, 1, kMostTokens,
             "Tokens of each reply. Default: 64");
  add_list(command, "--concurrency", arguments.concurrencies, 1, kMostSequences,
           "Requests sent at once. Default: 1");
  add_number(command, "--repeats", arguments.repeats, 1, 1000, "Timed runs a case. Default: 3");
  command.add_flag("--profile", arguments.profile, "Also time each kernel");
  command.add_flag("--json", arguments.json, "Print JSON");
  add_sampling_options(command, arguments.sampling);
  add_number(command, "--seed", arguments.seed, 0, INT64_MAX, "Of prompts and draws");
}

template <class Arguments>
const CLI::App& add_command(CLI::App& app, const char* name, const char* summary,
                            Arguments& arguments) {
  CLI::App& command = *app.add_subcommand(name, summary);
  describe(command, arguments);
  add_model_options(command, arguments.model, arguments.engine);
  return command;
}

int run(int argc, char** argv) {
  CLI::App app("Strait runs Qwen's hybrid models, and their relatives, on a CPU or a GPU.",
               "strait");
  app.set_version_flag("--version", "strait " STRAIT_VERSION);
  app.require_subcommand(0, 1);
  add_examples(
      app, {"strait chat", "strait serve ORG/MODEL --port 8000",
            R"(strait generate ORG/MODEL --prompt "Why is the sky blue?")",
            "strait batch ORG/MODEL -i requests.jsonl -o results.jsonl", "strait bench --help"});

  ChatArguments chat;
  GenerateArguments generate;
  ScoreArguments score;
  InspectArguments inspect;
  BenchArguments bench;
  const auto& is_chat = add_command(app, "chat", "Talk with a model", chat);
  const auto& is_generate = add_command(app, "generate", "Answer one prompt", generate);
  app.add_subcommand("serve", "Serve the APIs of OpenAI and Anthropic, as vllm serve does");
  app.add_subcommand("batch", "Answer a file of requests in OpenAI's batch format");
  const auto& is_score = add_command(app, "score", "Measure the perplexity of a text", score);
  const auto& is_inspect =
      add_command(app, "inspect", "Show what fits, and the bytes that a step moves", inspect);
  const auto& is_bench = add_command(app, "bench", "Measure prefill and decode rates", bench);

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> commands = app.get_subcommands();
    throw UsageError(describe_misuse(app, error),
                     commands.empty() ? "strait" : "strait " + commands.front()->get_name());
  }
  if (is_chat) return run_chat(chat);
  if (is_generate) return run_generate(generate);
  if (is_score) return run_score(score);
  if (is_inspect) return run_inspect(inspect);
  if (is_bench) return run_bench(bench);
  print_error("no command was given; try `strait chat`, or see `strait --help`");
  return kUsageError;
}

}  // namespace
}  // namespace strait

int main(int argc, char** argv) {
  // These read their flags as vLLM does, which CLI11 alone cannot.
  const std::string_view command = argc > 1 ? argv[1] : "";
  if (command == "serve") return strait::serve_main(argc - 1, argv + 1);
  if (command == "batch" || command == "run-batch") return strait::batch_main(argc - 1, argv + 1);
  return strait::run_reporting([&] { return strait::run(argc, argv); });
}
