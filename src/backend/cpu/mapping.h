#pragma once

#include <cstddef>
#include <cstdint>

namespace strait::cpu {

// Anonymous memory. A page costs nothing until it is touched.
class Mapping {
 public:
  enum class Pages : uint8_t { kSmall, kHuge };

  Mapping(int64_t bytes, Pages pages);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  size_t size_;
};

}  // namespace strait::cpu
