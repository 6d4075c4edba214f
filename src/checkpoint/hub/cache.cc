#include "checkpoint/hub/cache.h"

#include <fstream>

#include "checkpoint/hub/file.h"
#include "checkpoint/hub/names.h"

namespace strait::hub {

namespace fs = std::filesystem;

RepoCache::RepoCache(const fs::path& root, const std::string& repo) {
  std::string name = "models--" + repo;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

std::optional<std::string> RepoCache::commit_of(const std::string& revision) const {
  if (is_sha1(revision)) return revision;
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  return is_sha1(commit) ? std::optional(commit) : std::nullopt;
}

void RepoCache::set_commit(const std::string& revision, const std::string& commit) const {
  // Writing nothing when nothing changed lets a read-only cache work.
  if (commit_of(revision) == commit) return;
  const File lock = File::lock(lock_file("refs"));
  const fs::path draft = folder_ / "ref.incomplete";
  File file(draft);
  file.truncate();
  file.append(commit);  // no newline: huggingface_hub would take it for part of the hash
  file.publish(folder_ / "refs" / revision);
}

fs::path RepoCache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path RepoCache::lock_file(const std::string& hash) const { return locks_ / (hash + ".lock"); }

void RepoCache::link(const std::string& commit, const std::string& name,
                     const std::string& hash) const {
  const fs::path link = snapshot(commit) / name;
  if (fs::exists(link)) return;
  fs::create_directories(link.parent_path());
  fs::remove(link);  // a link whose blob was deleted
  fs::create_symlink((blobs() / hash).lexically_relative(link.parent_path()), link);
}

}  // namespace strait::hub
