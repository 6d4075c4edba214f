#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "server/batch/line_reader.h"

namespace strait::batch {

// A batch's input. It is read twice: at once to learn what it holds, and then as the engine has
// room. A request is a line that is not blank, and its key is a hash of its text.
class RequestFile {
 public:
  RequestFile(const std::string& path, size_t max_line_bytes);

  const File& file() const { return file_; }
  std::span<const uint64_t> keys() const { return keys_; }

  // Each call asks for a later request. The text is valid until the next.
  Line read(size_t request);
  // Fails, as read() does, if what is left of the file has changed since the first reading.
  void read_to_end();

 private:
  [[noreturn]] void fail_as_changed() const;

  File file_;
  std::vector<uint64_t> keys_;
  LineReader reader_;
  size_t next_ = 0;
};

}  // namespace strait::batch
