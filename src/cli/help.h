#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace strait {

// Ends the command's --help with these command lines.
void add_examples(CLI::App& command, const std::vector<std::string_view>& lines);

// " (did you mean NAME?)" with the name that `word` most resembles, or nothing if none is close.
std::string suggest(std::string_view word, const std::vector<std::string>& names);

// Why CLI11 has refused a command line. A word that it does not know comes first, since the other
// faults often follow from that one.
std::string describe_misuse(const CLI::App& app, const CLI::ParseError& error);

}  // namespace strait
