#pragma once

#include <string>
#include <vector>

#include "cli/launch_line.h"

// What becomes of the flags and values that vLLM has and Strait has not.
namespace strait {

class TextModel;
struct ModelFiles;

// What a launch line says about the model, which Strait reads from the model itself.
struct Claims {
  std::string stored_format;
  std::string tokenizer;
  std::string reasoning_parser;
  std::string tool_call_parser;
};

struct Translation {
  std::vector<Flag> flags;  // Strait's own
  std::vector<std::string> notices;
  Claims claims;
};

KnownFlags vllm_flags();

// Fails if the flags ask for something that Strait cannot do.
Translation translate(std::vector<Flag> flags);

// Fails on a claim that would change the replies, and gives a notice for any other that is wrong.
std::vector<std::string> check_claims(const Claims& claims, const ModelFiles& files,
                                      const TextModel& model);

}  // namespace strait
