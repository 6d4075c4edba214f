#pragma once

#include <string>
#include <vector>

#include "engine/model_files.h"
#include "engine/sizing.h"
#include "engine/text_options.h"

namespace CLI {
class App;
}

// The flags that load a model for many requests, which `serve` and the library share.
namespace strait {

struct LoadArguments {
  ModelName model{.needs_tokenizer = true};
  EngineOptions engine = kServerOptions;
  TextOptions text;
  int max_waiting = 4096;
};

// The limit on waiting replies joins the command's current group; the others have their own.
void add_load_options(CLI::App& command, LoadArguments& arguments);

// Throws an Error if the flags are malformed.
LoadArguments read_load_flags(const std::string& model, std::vector<std::string> words);

}  // namespace strait
