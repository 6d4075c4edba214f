#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

namespace strait {

// Text from a file or a request, fit for a one-line message: quoted, escaped and kept short.
inline std::string quote(std::string_view text) {
  constexpr size_t kMaxBytes = 160;
  return fmt::format("{:?}{}", text.substr(0, kMaxBytes), text.size() > kMaxBytes ? "..." : "");
}

}  // namespace strait
