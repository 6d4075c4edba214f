#pragma once

#include <chrono>
#include <filesystem>
#include <initializer_list>
#include <string>
#include <string_view>

namespace strait::hub {

// What huggingface_hub's environment variables say, so that both programs behave alike.
struct Settings {
  std::filesystem::path cache;
  std::string endpoint;
  std::string token;  // empty when the user has none
  bool offline = false;
  std::chrono::seconds timeout{30};  // the longest silence of a server

  static Settings from_environment();
};

// The first of these variables that is set and not blank, or an empty string.
std::string first_variable(std::initializer_list<const char*> names);

std::string trimmed(std::string_view text);
std::string lowercase(std::string text);

}  // namespace strait::hub
