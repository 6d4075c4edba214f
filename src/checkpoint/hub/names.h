#pragma once

#include <string_view>

// Checks for the names that become parts of paths in the cache.
namespace strait::hub {

// A relative path that stays below the folder that it is joined to.
bool is_contained_path(std::string_view path);

bool is_sha1(std::string_view text);
bool is_sha256(std::string_view text);

}  // namespace strait::hub
