#pragma once

#include <filesystem>
#include <set>
#include <string>

// The two JSON documents that decide what is downloaded.
namespace strait::hub {

struct Listing {
  std::string commit;
  std::set<std::string> files;
};

// Reads the hub's description of one revision of a repository.
Listing parse_listing(const std::string& text);

// The files that a model.safetensors.index.json names, each a contained path.
std::set<std::string> read_shard_names(const std::filesystem::path& index);

}  // namespace strait::hub
