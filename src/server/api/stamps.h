#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace strait::server {

// The prefix, then 24 random hexadecimal digits. Unique, and no secret.
std::string random_id(std::string_view prefix);

int64_t unix_seconds();

}  // namespace strait::server
