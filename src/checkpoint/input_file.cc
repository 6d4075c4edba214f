#include "checkpoint/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string_view>

#include "base/error.h"

namespace strait {

InputFile::Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : name_(path.string()), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (descriptor_.number < 0 || fstat(descriptor_.number, &status) != 0) {
    if (errno == ENOENT) fail("{} is missing; check the path, or download the model again", name_);
    fail("cannot open {}: {}; check the path and its permissions", name_, std::strerror(errno));
  }
  if (!S_ISREG(status.st_mode)) fail("{} is not a regular file; check the path", name_);
  size_ = status.st_size;

  constexpr std::string_view kLfsPointer = "version https://git-lfs";
  if (read_text(0, std::min<int64_t>(size_, kLfsPointer.size())) == kLfsPointer) {
    fail("{} is only a Git LFS pointer; run `git lfs pull` in its folder", name_);
  }
}

void InputFile::read(int64_t offset, std::span<std::byte> target) const {
  while (!target.empty()) {
    const ssize_t count = pread(descriptor_.number, target.data(), target.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read {}: {}; check its disk", name_, std::strerror(errno));
    if (count == 0) fail("{} is cut off; download it again", name_);
    offset += count;
    target = target.subspan(count);
  }
}

std::string InputFile::read_text(int64_t offset, int64_t size) const {
  std::string text(size, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::shared_ptr<const std::byte> InputFile::map(int64_t offset, int64_t size) const {
  const int64_t lead = offset % getpagesize();
  const size_t length = lead + size;
  void* start = mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor_.number, offset - lead);
  if (start == MAP_FAILED) {
    fail("cannot map {}: {}; move the model to a local disk, or raise `ulimit -v`", name_,
         std::strerror(errno));
  }
  madvise(start, length, MADV_RANDOM);
  return {static_cast<const std::byte*>(start) + lead,
          [start, length](const std::byte*) { munmap(start, length); }};
}

}  // namespace strait
