#pragma once

#include <set>
#include <string>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/remote.h"

namespace strait::hub {

// Brings into the snapshot of `commit` those of the named files that it lacks.
void download(RemoteRepo& remote, const RepoCache& cache, const std::string& commit,
              const std::set<std::string>& names);

}  // namespace strait::hub
