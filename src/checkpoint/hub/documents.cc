#include "checkpoint/hub/documents.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/error.h"
#include "checkpoint/hub/names.h"

namespace strait::hub {

using nlohmann::json;

Listing parse_listing(const std::string& text) {
  Listing listing;
  try {
    const json document = json::parse(text);
    listing.commit = document.at("sha").get_ref<const std::string&>();
    for (const json& file : document.at("siblings")) {
      listing.files.insert(file.at("rfilename").get_ref<const std::string&>());
    }
  } catch (const json::exception&) {
    fail("the hub's answer is not a list of files; check HF_ENDPOINT and the network");
  }
  if (!is_sha1(listing.commit)) fail("the hub's answer names no valid commit; check HF_ENDPOINT");
  return listing;
}

std::set<std::string> read_shard_names(const std::filesystem::path& index) {
  constexpr uintmax_t kMaxBytes = 100 << 20;  // what the loader takes
  if (std::filesystem::file_size(index) > kMaxBytes) {
    fail("{} is over the limit of {} MiB; choose another model", index.string(), kMaxBytes >> 20);
  }
  std::ostringstream text;
  text << std::ifstream(index).rdbuf();

  std::set<std::string> names;
  try {
    const json document = json::parse(std::move(text).str());
    for (const json& name : document.at("weight_map")) {
      names.insert(name.get_ref<const std::string&>());
    }
  } catch (const json::exception&) {
    names.clear();
  }
  if (names.empty()) {
    fail("{} has no valid weight_map; delete it to download it again", index.string());
  }
  for (const std::string& name : names) {
    if (!is_contained_path(name) || !name.ends_with(".safetensors")) {
      fail("{} names {:?}, which is no safetensors file of that model; choose another model",
           index.string(), name.substr(0, 200));
    }
  }
  return names;
}

}  // namespace strait::hub
