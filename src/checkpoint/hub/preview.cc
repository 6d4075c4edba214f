#include "checkpoint/hub/preview.h"

#include <unistd.h>

#include <vector>

#include "checkpoint/hub/file.h"
#include "checkpoint/hub/retry.h"

namespace strait::hub {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kStartBytes = 24 << 20;  // twice a header with Qwen's vocabulary
constexpr uint64_t kLeastDownload = 1 << 30;

struct TemporaryFolder {
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
  fs::path path;
};

void write_stand_in(RemoteRepo& remote, const RemoteFile& file, const fs::path& path) {
  struct Enough {};
  File start(path);
  try {
    Retry().run([&] {
      start.truncate();
      remote.read(file, 0, [&](uint64_t position, std::string_view bytes) {
        start.append(bytes);
        if (position + bytes.size() >= kStartBytes) throw Enough();
      });
    });
  } catch (const Enough&) {
    fs::resize_file(path, file.size);
  }
}

}  // namespace

void preview(RemoteRepo& remote, const RepoCache& cache, const std::string& commit,
             const std::set<std::string>& names,
             const std::function<void(const fs::path& folder)>& look) {
  const fs::path snapshot = cache.snapshot(commit);
  std::vector<RemoteFile> missing;
  uint64_t bytes = 0;
  for (const std::string& name : names) {
    if (fs::exists(snapshot / name)) continue;
    missing.push_back(Retry().run([&] { return remote.describe(commit, name); }));
    bytes += missing.back().size;
  }
  if (bytes < kLeastDownload) return;

  const TemporaryFolder folder{cache.blobs().parent_path() / fmt::format("preview-{}", getpid())};
  for (const RemoteFile& file : missing) write_stand_in(remote, file, folder.path / file.name);
  for (const std::string& name : names) {
    if (fs::exists(folder.path / name)) continue;
    fs::create_symlink(fs::absolute(snapshot / name), folder.path / name);
  }
  look(folder.path);
}

}  // namespace strait::hub
