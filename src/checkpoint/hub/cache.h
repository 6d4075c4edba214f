#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace strait::hub {

// One repository's folder in the cache, laid out as huggingface_hub does it:
//   refs/REVISION          the commit that a branch or tag was last seen at
//   blobs/HASH             a whole, verified file
//   snapshots/COMMIT/NAME  a link to a blob
class RepoCache {
 public:
  RepoCache(const std::filesystem::path& root, const std::string& repo);

  std::optional<std::string> commit_of(const std::string& revision) const;
  void set_commit(const std::string& revision, const std::string& commit) const;

  std::filesystem::path snapshot(const std::string& commit) const;
  std::filesystem::path blobs() const { return folder_ / "blobs"; }
  std::filesystem::path lock_file(const std::string& hash) const;

  // Makes a blob appear in a snapshot. The caller holds the blob's lock.
  void link(const std::string& commit, const std::string& name, const std::string& hash) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace strait::hub
