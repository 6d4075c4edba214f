#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include "base/error.h"

namespace strait {

// Several times the text that the longest context holds.
inline constexpr size_t kMaxPromptBytes = size_t{16} << 20;

// Thrown when nobody reads standard output any more.
struct ClosedPipe {};

// A malformed command line, which has an exit code of its own.
struct UsageError : Error {
  // `command` is such as "strait serve".
  UsageError(std::string_view cause, std::string_view command)
      : Error(fmt::format("{}; see `{} --help`", cause, command)) {}
};

inline constexpr int kUsageError = 2;

// Gives the command's exit code, or reports what it throws and gives that of a failure.
int run_reporting(const std::function<int()>& command);

// Unbuffered writes to standard output and standard error.
void print_out(std::string_view text);
void print_aside(std::string_view text);

// What is not the result, such as reasoning and rates: on standard error, dim on a terminal.
void print_dim(std::string_view text);

// "strait: MESSAGE", on one line.
void print_error(std::string_view message);

// A line of a server's log, after the time.
void print_log(std::string_view message);

// Replaces what a terminal would obey, tabs and newlines aside, with signs that it only shows.
std::string defuse_controls(std::string_view text);

// The UTF-8 text of a file, or of standard input for "-", without a byte order mark and with
// Unix line ends.
std::string read_text(const std::string& path, size_t max_bytes);

// As read_text() cleans a file. `what` names the text in an error.
std::string clean_text(std::string text, std::string_view what);

}  // namespace strait
