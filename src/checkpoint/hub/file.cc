#include "checkpoint/hub/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <utility>

namespace strait::hub {

namespace fs = std::filesystem;

File::File(fs::path path) : path_(std::move(path)) {
  fs::create_directories(path_.parent_path());
  descriptor_ = check(::open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::lock(const fs::path& path) {
  for (;;) {
    File file(path);
    if (::flock(file.descriptor_, LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) std::fputs("Waiting for another download of this model\n", stderr);
      file.check(::flock(file.descriptor_, LOCK_EX));
    }
    // Python's filelock may delete the file as it lets go, and a lock on that guards nothing.
    struct stat status{};
    file.check(::fstat(file.descriptor_, &status));
    if (status.st_nlink > 0) return file;
  }
}

size_t File::read(uint64_t offset, std::span<char> buffer) const {
  return check(::pread(descriptor_, buffer.data(), buffer.size(), static_cast<off_t>(offset)));
}

void File::append(std::string_view bytes) {
  while (!bytes.empty()) {
    bytes.remove_prefix(check(::write(descriptor_, bytes.data(), bytes.size())));
  }
}

void File::truncate() { check(::ftruncate(descriptor_, 0)); }

void File::publish(const fs::path& destination) {
  check(::fsync(descriptor_));
  fs::create_directories(destination.parent_path());
  fs::rename(path_, destination);
}

int64_t File::check(int64_t result) const {
  if (result >= 0) return result;
  const std::error_code cause(errno, std::generic_category());
  throw fs::filesystem_error("cache file", path_, cause);
}

}  // namespace strait::hub
