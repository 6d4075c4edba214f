#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace strait {

// One of a checkpoint's files, open for reading. Several threads may read at once.
class InputFile {
 public:
  // Throws if the file is missing, or is only a Git LFS pointer to its contents.
  explicit InputFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  int64_t size() const { return size_; }

  // Both throw unless the file has all the bytes asked for.
  void read(int64_t offset, std::span<std::byte> target) const;
  std::string read_text(int64_t offset, int64_t size) const;

  // Bytes that will be read here and there, with no reading ahead. They outlive this object.
  std::shared_ptr<const std::byte> map(int64_t offset, int64_t size) const;

 private:
  // A member of its own, so that the file is closed when the constructor throws too.
  struct Descriptor {
    explicit Descriptor(int opened) : number(opened) {}
    Descriptor(const Descriptor&) = delete;
    ~Descriptor();
    int number;
  };

  std::string name_;
  Descriptor descriptor_;
  int64_t size_ = 0;
};

}  // namespace strait
