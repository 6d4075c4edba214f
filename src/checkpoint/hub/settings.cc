#include "checkpoint/hub/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <fstream>

#include "base/error.h"

namespace strait::hub {
namespace {

namespace fs = std::filesystem;

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string value = first_variable(names);
  if (value.empty()) return fallback;
  // Dockerfiles and .env files leave the tilde unexpanded.
  return value.starts_with("~/") ? first_variable({"HOME"}) + value.substr(1) : value;
}

bool is_switched_on(const char* name) {
  const std::string value = lowercase(first_variable({name}));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

}  // namespace

Settings Settings::from_environment() {
  const fs::path caches = path_variable({"XDG_CACHE_HOME"}, first_variable({"HOME"}) + "/.cache");
  const fs::path home = path_variable({"HF_HOME"}, caches / "huggingface");

  Settings settings;
  settings.cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  settings.offline = is_switched_on("HF_HUB_OFFLINE") || is_switched_on("TRANSFORMERS_OFFLINE");

  settings.endpoint = first_variable({"HF_ENDPOINT"});
  if (settings.endpoint.empty()) settings.endpoint = "https://huggingface.co";
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();

  settings.token = first_variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (settings.token.empty()) {
    std::ifstream(path_variable({"HF_TOKEN_PATH"}, home / "token")) >> settings.token;
  }

  if (const std::string text = first_variable({"HF_HUB_DOWNLOAD_TIMEOUT"}); !text.empty()) {
    int seconds = 0;
    std::from_chars(text.data(), text.data() + text.size(), seconds);
    if (seconds <= 0) fail("HF_HUB_DOWNLOAD_TIMEOUT is {:?}; set it to a number of seconds", text);
    settings.timeout =
        std::min<std::chrono::seconds>(std::chrono::seconds(seconds), std::chrono::hours(24));
  }
  return settings;
}

std::string first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (std::string text = trimmed(value ? value : ""); !text.empty()) return text;
  }
  return {};
}

std::string trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  const size_t first = text.find_first_not_of(kBlanks);
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(kBlanks) + 1 - first));
}

std::string lowercase(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

}  // namespace strait::hub
