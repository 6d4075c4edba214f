#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "checkpoint/input_file.h"

namespace strait::gguf {

// Fails, saying what is wrong with a part of a file: with `key "x"`, for instance.
[[noreturn]] inline void fail_damaged(const InputFile& file, std::string_view subject,
                                      std::string_view cause) {
  fail("{} in {} {}; download or convert the file again", subject, file.name(), cause);
}

// Walks through a file's header. No count that it is given can take it past the end.
class Cursor {
 public:
  static constexpr int64_t kMaxHeaderBytes = 256 << 20;

  Cursor(const InputFile& file, int64_t position, std::string subject)
      : file_(file), position_(position), subject_(std::move(subject)) {}

  int64_t position() const { return position_; }

  // What is being read, for errors.
  void set_subject(std::string subject) { subject_ = std::move(subject); }
  [[noreturn]] void reject(std::string_view cause) const { fail_damaged(file_, subject_, cause); }

  // Throws unless `count` items of `bytes` each can follow.
  void require(uint64_t count, int bytes) const {
    if (count > static_cast<uint64_t>(file_.size() - position_) / bytes) {
      reject("passes the end of the file");
    }
    if (position_ + static_cast<int64_t>(count) * bytes > kMaxHeaderBytes) {
      reject(fmt::format("passes the limit of {} MiB for a header", kMaxHeaderBytes >> 20));
    }
  }

  void skip(uint64_t count, int bytes) {
    require(count, bytes);
    position_ += static_cast<int64_t>(count) * bytes;
  }

  template <class Number>
  Number number() {
    Number value{};
    take(sizeof(value)).copy(reinterpret_cast<char*>(&value), sizeof(value));
    return value;
  }

  std::string text() { return std::string(take(number<uint64_t>())); }

 private:
  std::string_view take(uint64_t count) {
    constexpr int64_t kBufferBytes = 64 << 10;
    const int64_t start = position_;
    skip(count, 1);
    if (position_ > buffer_start_ + std::ssize(buffer_)) {
      const int64_t ahead = std::min(kBufferBytes, file_.size() - start);
      buffer_ = file_.read_text(start, std::max(position_ - start, ahead));
      buffer_start_ = start;
    }
    return {buffer_.data() + (start - buffer_start_), count};
  }

  const InputFile& file_;
  int64_t position_;
  std::string subject_;
  std::string buffer_;
  int64_t buffer_start_ = 0;
};

}  // namespace strait::gguf
