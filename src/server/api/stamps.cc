#include "server/api/stamps.h"

#include <fmt/format.h>

#include <ctime>
#include <random>

namespace strait::server {

std::string random_id(std::string_view prefix) {
  thread_local std::random_device device;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, device(), device(), device());
}

int64_t unix_seconds() { return std::time(nullptr); }

}  // namespace strait::server
