#pragma once

#include <set>
#include <string>

// Picks one of the quantisations that a repository of GGUF files offers.
namespace strait::hub {

// The models among `files` that `tag` names, each by its first file. A tag such as "Q4_K_M" is a
// part of a file's path between separators, in any case, or the whole path.
std::set<std::string> find_gguf_models(const std::set<std::string>& files, const std::string& tag);

// All the files of the model that begins with `first`.
std::set<std::string> gguf_parts(const std::string& first);

// A tag for each model among `files`, with commas between. Empty if there is none.
std::string list_gguf_tags(const std::set<std::string>& files);

}  // namespace strait::hub
