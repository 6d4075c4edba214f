#include "checkpoint/hub/names.h"

#include <algorithm>
#include <string>

namespace strait::hub {
namespace {

bool consists_of(std::string_view text, std::string_view alphabet) {
  return text.find_first_not_of(alphabet) == std::string_view::npos;
}

bool is_hex(std::string_view text) { return consists_of(text, "0123456789abcdef"); }

// The hub's own rule. Its ban on "--" keeps the names of cache folders unambiguous.
bool is_name_part(std::string_view part) {
  return !part.empty() && part.size() <= 96 &&
         consists_of(part, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.") &&
         part.find("--") == std::string_view::npos && part.find("..") == std::string_view::npos &&
         part.front() != '.' && part.front() != '-' && part.back() != '.' && part.back() != '-';
}

}  // namespace

bool is_repo_name(std::string_view name) {
  const size_t slash = name.find('/');
  return is_name_part(name.substr(0, slash)) &&
         (slash == std::string_view::npos || is_name_part(name.substr(slash + 1)));
}

bool is_contained_path(std::string_view path) {
  if (std::ranges::any_of(path, [](unsigned char c) { return c < ' ' || c == 0x7f; })) return false;
  const std::string framed = '/' + std::string(path) + '/';
  return std::ranges::none_of(std::initializer_list<const char*>{"//", "/./", "/../", "\\"},
                              [&](const char* bad) { return framed.find(bad) != framed.npos; });
}

bool is_sha1(std::string_view text) { return text.size() == 40 && is_hex(text); }
bool is_sha256(std::string_view text) { return text.size() == 64 && is_hex(text); }

}  // namespace strait::hub
