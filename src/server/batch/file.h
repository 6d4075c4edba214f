#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace strait::batch {

// An open regular file. A failure is an Error that names it and the cause.
class File {
 public:
  // `flags` are those of open(2).
  File(std::string path, int flags);
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const std::string& path() const { return path_; }
  struct stat status() const;
  bool is_at(const std::string& path) const;

  // Appends up to `size` bytes to `text`, and gives their number, which is less only at the end.
  size_t read(int64_t offset, size_t size, std::string& text) const;

  // False if another process holds the lock. It lasts until the file is closed.
  bool try_lock();
  void append(std::string_view bytes);
  void truncate(int64_t size);
  void sync();
  // Takes the other file's place and permissions, at once and only when its bytes are on the disk.
  void replace(const File& other);

 private:
  int64_t check(int64_t result, std::string_view action) const;

  std::string path_;
  int descriptor_;
};

}  // namespace strait::batch
