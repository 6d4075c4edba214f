#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace strait::hub {

// An open file in the cache, created with its folders if it is missing. Failures throw
// std::filesystem::filesystem_error, as the operations on folders around it do.
class File {
 public:
  explicit File(std::filesystem::path path);
  File(File&& other) noexcept;
  ~File();

  // Opens `path` and waits for the flock that huggingface_hub takes too, which lasts until closing.
  static File lock(const std::filesystem::path& path);

  // Returns the number of bytes read, 0 at the end.
  size_t read(uint64_t offset, std::span<char> buffer) const;
  void append(std::string_view bytes);
  void truncate();

  // Gives the file its final name, once its bytes would survive a power cut.
  void publish(const std::filesystem::path& destination);

 private:
  int64_t check(int64_t result) const;

  std::filesystem::path path_;
  int descriptor_ = -1;
};

}  // namespace strait::hub
