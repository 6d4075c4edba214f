#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "engine/model_files.h"
#include "engine/sizing.h"

// The options that all commands share, and the kinds that they are made of.
namespace strait {

inline constexpr int kMostSequences = 1 << 16;
inline constexpr int kMostRows = 1 << 20;
inline constexpr int kMostTokens = 1 << 30;

// Accepts decimal digits only, and drops leading zeros, which CLI11 would take for octal.
CLI::Validator between(int64_t least, int64_t most);

// Writes out vLLM's suffixes: 32k is 32,000, 32K is 32,768, and so on for m, M, g and G.
std::string expand_suffix(const std::string& text);

template <class T>
CLI::Option* add_number(CLI::App& command, const std::string& name, T& target, int64_t least,
                        int64_t most, const std::string& help) {
  return command.add_option(name, target, help)->transform(between(least, most));
}

// Above 0, and at most `most`.
void add_amount(CLI::App& command, const std::string& name, double& target, double most,
                const std::string& help);

void add_model_options(CLI::App& command, ModelName& model, EngineOptions& engine);

}  // namespace strait
