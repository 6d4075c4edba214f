#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/remote.h"

namespace strait::hub {

// If much of the named files is yet to be downloaded, shows `look` a temporary folder in which each
// has its size and its first bytes, and then a hole.
void preview(RemoteRepo& remote, const RepoCache& cache, const std::string& commit,
             const std::set<std::string>& names,
             const std::function<void(const std::filesystem::path& folder)>& look);

}  // namespace strait::hub
