#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/reply_options.h"
#include "engine/model_files.h"
#include "engine/sizing.h"

// Each command's arguments, as main.cc parses them, and its entry point, which gives the exit code.
namespace strait {

struct ChatArguments {
  ModelName model{"HuggingFaceTB/SmolLM2-135M-Instruct"};
  EngineOptions engine;
  ReplyOptions reply;
  std::optional<std::string> system;
};
int run_chat(ChatArguments arguments);

struct GenerateArguments {
  ModelName model;
  EngineOptions engine;
  ReplyOptions reply;
  std::optional<std::string> system;
  std::optional<std::string> prompt;
  bool raw = false;
};
int run_generate(const GenerateArguments& arguments);

struct ScoreArguments {
  ModelName model;
  EngineOptions engine;
  std::optional<std::string> file;
  std::vector<int32_t> token_ids;
  bool json = false;
};
int run_score(ScoreArguments arguments);

struct InspectArguments {
  ModelName model;
  EngineOptions engine;
  std::optional<int> tokens;
  int decode_rows = 0;
  int drafts = 0;
  int context = 0;
  std::optional<double> memory_gib;
  bool json = false;
};
int run_inspect(InspectArguments arguments);

struct BenchArguments {
  ModelName model;
  EngineOptions engine{.max_num_seqs = 0};
  GenerationConfig sampling;
  uint64_t seed = 0;
  std::vector<int> input_lengths{512};
  int output_length = 64;
  std::vector<int> concurrencies{1};
  int repeats = 3;
  bool profile = false;
  bool json = false;
};
int run_bench(BenchArguments arguments);

}  // namespace strait
