#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/load_flags.h"
#include "cli/vllm_flags.h"

// The flags of `serve` and `batch`, the two commands that take a launch line of vLLM's.
namespace strait {

struct LaunchArguments : LoadArguments {
  std::vector<std::string> names;  // that the model is served under
  Claims claims;
  std::vector<std::string> notices;
};

// A flag that takes the words up to the next flag.
void add_words(CLI::App& command, const std::string& name, std::vector<std::string>& target,
               const std::string& help);

// Adds the flags that both commands have to the command's own, and reads the words. False if they
// only ask for help, which it prints. Throws a UsageError if they are malformed.
bool read_launch_flags(CLI::App& command, std::span<const std::string> words,
                       LaunchArguments& arguments);

}  // namespace strait
