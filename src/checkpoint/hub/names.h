#pragma once

#include <string_view>

// Checks for the names that become parts of paths in the cache.
namespace strait::hub {

// Whether `name` has the form of a repository's name, "ORG/NAME" or "NAME". Asks no server.
bool is_repo_name(std::string_view name);

// A relative path that stays below the folder that it is joined to.
bool is_contained_path(std::string_view path);

bool is_sha1(std::string_view text);
bool is_sha256(std::string_view text);

}  // namespace strait::hub
