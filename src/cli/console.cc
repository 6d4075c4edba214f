#include "cli/console.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <exception>
#include <memory>
#include <new>
#include <system_error>

#include "base/error.h"
#include "base/format_bytes.h"
#include "text/unicode.h"

namespace strait {
namespace {

bool write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) text.remove_prefix(written);
  }
  return true;
}

struct CloseFile {
  void operator()(std::FILE* file) const {
    if (file != stdin) std::fclose(file);
  }
};

void print_line(std::string_view label, std::string_view message) {
  std::string line = defuse_controls(message);
  std::ranges::replace(line, '\n', ' ');
  print_aside(fmt::format("{} {}\n", label, line));
}

constexpr std::string_view kOutOfMemory =
    "strait: out of memory; free some, or use a smaller model or input\n";

// Some lacks of memory cannot be caught: even the destructor of a JSON document allocates.
void report_uncaught_lack_of_memory() {
  static const std::terminate_handler usual = std::set_terminate([] {
    try {
      if (std::current_exception()) throw;
    } catch (const std::bad_alloc&) {
      print_aside(kOutOfMemory);
      std::_Exit(1);
    } catch (...) {
      usual();
    }
    usual();
  });
}

}  // namespace

int run_reporting(const std::function<int()>& command) {
  // A download has to survive a closed socket, so a closed pipe arrives as an error too.
  std::signal(SIGPIPE, SIG_IGN);
  report_uncaught_lack_of_memory();
  try {
    return command();
  } catch (const ClosedPipe&) {
    return 128 + SIGPIPE;
  } catch (const UsageError& error) {
    print_error(error.what());
    return kUsageError;
  } catch (const std::bad_alloc&) {
    print_aside(kOutOfMemory);
  } catch (const std::system_error& error) {
    print_error(error.code() == std::errc::resource_unavailable_try_again
                    ? "cannot start a thread; free some memory, or raise the limit on processes"
                    : error.what());
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  return 1;
}

void print_out(std::string_view text) {
  if (write_all(STDOUT_FILENO, text)) return;
  if (errno == EPIPE) throw ClosedPipe();
  fail("cannot write the output ({}); send it somewhere else", std::strerror(errno));
}

void print_aside(std::string_view text) { write_all(STDERR_FILENO, text); }

void print_dim(std::string_view text) {
  static const bool on_terminal = isatty(STDERR_FILENO) != 0;
  const std::string safe = defuse_controls(text);
  print_aside(on_terminal ? fmt::format("\033[2m{}\033[0m", safe) : safe);
}

void print_error(std::string_view message) { print_line("strait:", message); }

void print_log(std::string_view message) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> time{};
  std::strftime(time.data(), time.size(), "%F %T", localtime_r(&now, &local));
  print_line(time.data(), message);
}

std::string defuse_controls(std::string_view text) {
  constexpr int32_t kControlPictures = 0x2400;
  constexpr int32_t kReplacement = 0xFFFD;
  std::string safe;
  for (size_t offset = 0; offset < text.size();) {
    const auto [value, length] = code_point_at(text, offset);
    if (value < 0 || (value >= 0x7F && value < 0xA0)) {
      safe += to_utf8(kReplacement);
    } else if (value >= ' ' || value == '\n' || value == '\t') {
      safe += text.substr(offset, length);
    } else if (value != '\r') {
      safe += to_utf8(kControlPictures + value);
    }
    offset += length;
  }
  return safe;
}

std::string read_text(const std::string& path, size_t max_bytes) {
  const std::string name = path == "-" ? "standard input" : path;
  const std::unique_ptr<std::FILE, CloseFile> file(path == "-" ? stdin
                                                               : std::fopen(path.c_str(), "rb"));
  const auto check_size = [&](size_t size) {
    if (size <= max_bytes) return;
    fail("{} is longer than the limit of {}; split it", name,
         format_bytes(static_cast<int64_t>(max_bytes)));
  };
  struct stat status{};
  if (file && fstat(fileno(file.get()), &status) == 0) check_size(status.st_size);

  std::string text;
  std::array<char, 1 << 16> block{};
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    const std::string_view read(block.data(),
                                std::fread(block.data(), 1, block.size(), file.get()));
    check_size(text.size() + read.size());
    text += read;
    if (read.find('\0') != std::string_view::npos) break;  // enough to be refused as no text
  }
  if (!file || std::ferror(file.get()) != 0) {
    fail("cannot read {} ({}); give a text file", name, std::strerror(errno));
  }
  return clean_text(std::move(text), name);
}

std::string clean_text(std::string text, std::string_view what) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF") ||
      text.find('\0') != std::string::npos) {
    fail("{} is UTF-16 or not text; save it as UTF-8", what);
  }
  require_utf8(text, what);
  size_t kept = 0;
  for (size_t i = text.starts_with("\xEF\xBB\xBF") ? 3 : 0; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
  }
  text.resize(kept);
  return text;
}

}  // namespace strait
