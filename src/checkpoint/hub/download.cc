#include "checkpoint/hub/download.h"

#include <algorithm>
#include <vector>

#include "checkpoint/hub/file.h"
#include "checkpoint/hub/partial_blob.h"
#include "checkpoint/hub/progress.h"
#include "checkpoint/hub/retry.h"

namespace strait::hub {
namespace {

namespace fs = std::filesystem;

bool has_blob(const RepoCache& cache, const RemoteFile& file) {
  std::error_code error;
  return fs::file_size(cache.blobs() / file.hash, error) == file.size && !error;
}

uint64_t bytes_present(const RepoCache& cache, const RemoteFile& file) {
  if (has_blob(cache, file)) return file.size;
  std::error_code error;
  const uint64_t size = fs::file_size(PartialBlob::path(cache.blobs(), file), error);
  return error ? 0 : std::min(size, file.size);
}

void require_space(const RepoCache& cache, const std::string& repo, uint64_t bytes) {
  fs::create_directories(cache.blobs());
  const fs::space_info space = fs::space(cache.blobs());
  // Some network file systems report a capacity of zero.
  if (space.capacity == 0 || bytes <= space.available) return;
  fail(
      "{} needs {} more, but the disk of {} has {} free; make room or set HF_HOME to a larger disk",
      repo, format_size(bytes), cache.blobs().string(), format_size(space.available));
}

// Receives the bytes that `blob` lacks, and reports its size as it grows.
void fill(RemoteRepo& remote, const RemoteFile& file, PartialBlob& blob,
          const std::function<void(uint64_t)>& report) {
  Retry retry;
  uint64_t furthest = blob.size();
  const auto store = [&](uint64_t position, std::string_view bytes) {
    if (position != blob.size()) blob.clear();  // the server ignored the range
    if (position + bytes.size() > file.size) {
      fail("the hub sends more of {} than the size that it stated; check HF_ENDPOINT", file.name);
    }
    blob.append(bytes);
    if (blob.size() > furthest) {
      furthest = blob.size();
      retry.note_progress();
    }
    report(blob.size());
  };
  retry.run([&] {
    if (blob.size() < file.size) remote.read(file, blob.size(), store);
  });
}

void download_blob(RemoteRepo& remote, const RepoCache& cache, const RemoteFile& file,
                   const std::function<void(uint64_t)>& report) {
  PartialBlob blob(cache.blobs(), file);
  // The bytes that an earlier run left may be the damaged ones, so a mismatch gets a fresh start.
  for (int attempt = 0; attempt < 2; ++attempt) {
    fill(remote, file, blob, report);
    if (blob.publish()) return;
  }
  fail("{} of {} does not match its hash after two downloads; check the network and HF_ENDPOINT",
       file.name, remote.name());
}

}  // namespace

void download(RemoteRepo& remote, const RepoCache& cache, const std::string& commit,
              const std::set<std::string>& names) {
  std::vector<RemoteFile> files;
  uint64_t total = 0;
  uint64_t present = 0;
  for (const std::string& name : names) {
    if (fs::exists(cache.snapshot(commit) / name)) continue;
    files.push_back(Retry().run([&] { return remote.describe(commit, name); }));
    total += files.back().size;
    present += bytes_present(cache, files.back());
  }
  if (files.empty()) return;
  if (present < total) {
    require_space(cache, remote.name(), total - present);
    fmt::print(stderr, "Downloading {} of {} ({}{})\n",
               files.size() == 1 ? files[0].name : fmt::format("{} files", files.size()),
               remote.name(), format_size(total - present), present > 0 ? " left" : "");
  }

  Progress progress(present, total);
  uint64_t finished = 0;
  for (const RemoteFile& file : files) {
    const File lock = File::lock(cache.lock_file(file.hash));
    if (!has_blob(cache, file)) {
      download_blob(remote, cache, file, [&](uint64_t size) { progress.update(finished + size); });
    }
    cache.link(commit, file.name, file.hash);
    finished += file.size;
  }
}

}  // namespace strait::hub
