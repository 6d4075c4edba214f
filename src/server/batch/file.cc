#include "server/batch/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <utility>

#include "base/error.h"

namespace strait::batch {

File::File(std::string path, int flags) : path_(std::move(path)) {
  struct stat found{};
  if (path_ == "-" || (stat(path_.c_str(), &found) == 0 && !S_ISREG(found.st_mode))) {
    fail("{} is not a regular file, which a batch needs in order to resume; name one", path_);
  }
  descriptor_ = open(path_.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail("cannot open {} ({}); check the path", path_, std::strerror(errno));
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

struct stat File::status() const {
  struct stat own{};
  check(fstat(descriptor_, &own), "read");
  return own;
}

bool File::is_at(const std::string& path) const {
  const struct stat own = status();
  struct stat other{};
  return stat(path.c_str(), &other) == 0 && other.st_dev == own.st_dev &&
         other.st_ino == own.st_ino;
}

size_t File::read(int64_t offset, size_t size, std::string& text) const {
  const size_t start = text.size();
  text.resize(start + size);
  size_t done = 0;
  for (size_t news = 1; news > 0 && done < size; done += news) {
    news = check(pread(descriptor_, &text[start + done], size - done, offset + done), "read");
  }
  text.resize(start + done);
  return done;
}

bool File::try_lock() {
  const int result = flock(descriptor_, LOCK_EX | LOCK_NB);
  if (result != 0 && errno == EWOULDBLOCK) return false;
  check(result, "lock");
  return true;
}

void File::append(std::string_view bytes) {
  while (!bytes.empty()) {
    bytes.remove_prefix(check(write(descriptor_, bytes.data(), bytes.size()), "write"));
  }
}

void File::truncate(int64_t size) { check(ftruncate(descriptor_, size), "write"); }

void File::sync() { check(fdatasync(descriptor_), "write"); }

void File::replace(const File& other) {
  // A file system without permissions refuses this, and then there are none to keep.
  fchmod(descriptor_, other.status().st_mode);
  sync();
  check(rename(path_.c_str(), std::filesystem::canonical(other.path_).c_str()), "rename");
  path_ = other.path_;
}

int64_t File::check(int64_t result, std::string_view action) const {
  if (result >= 0) return result;
  fail("cannot {} {} ({}); mend that and run the same command, which resumes", action, path_,
       std::strerror(errno));
}

}  // namespace strait::batch
