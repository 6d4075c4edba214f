#include "fuzz/targets.h"

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

#include "base/error.h"
#include "text/unicode.h"

namespace strait::fuzz {

void run_target(std::string_view input) {
  static const auto target = [] {
    const std::map<std::string_view, void (*)(std::string_view)> targets{
        {"safetensors", safetensors_file},
        {"quantised", quantised_modules},
        {"gguf", gguf_file},
        {"tokenizer", tokenizer_files},
        {"text", tokenizer_text},
        {"jinja", chat_template},
        {"calls", tool_calls},
        {"requests", api_request}};
    const char* const name = std::getenv("FUZZ_TARGET");
    require(name != nullptr && targets.contains(name), "FUZZ_TARGET names a target");
    return targets.at(name);
  }();
  target(input);
}

std::string_view take_part(std::string_view& input) {
  const std::string_view part = input.substr(0, input.find('\0'));
  input.remove_prefix(std::min(part.size() + 1, input.size()));
  return part;
}

void write_file(const char* name, std::string_view bytes) {
  std::filesystem::remove(name);  // ext4 writes a file out at once if it was truncated
  std::ofstream(name, std::ios::binary) << bytes;
}

void require(bool holds, std::string_view what) {
  if (holds) return;
  fmt::print(stderr, "It does not hold that {}\n", what);
  std::abort();
}

bool is_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size(); at += code_point_at(text, at).length) {
    if (code_point_at(text, at).value < 0) return false;
  }
  return true;
}

}  // namespace strait::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    strait::fuzz::run_target({reinterpret_cast<const char*>(data), size});
  } catch (const strait::Error&) {  // NOLINT(bugprone-empty-catch): most inputs are refused
  }
  return 0;
}
