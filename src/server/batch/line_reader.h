#pragma once

#include <iconv.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/batch/file.h"

namespace strait::batch {

struct Line {
  std::string_view text;  // without outer white space or a byte order mark
  int64_t number = 0;     // from 1
  int64_t offset = 0;     // of the text, in a UTF-8 file with no line that is too long
  bool ended = false;     // by a newline
  bool too_long = false;  // the text is only its start
};

// Reads a file's lines that are not blank, in memory for one of them. UTF-16 with a byte order
// mark, which Windows PowerShell writes, comes as UTF-8.
class LineReader {
 public:
  // The file outlives it.
  LineReader(const File& file, size_t max_line_bytes);

  // The text is valid until the next call.
  std::optional<Line> next();

  bool is_utf16() const { return utf16_ != nullptr; }

 private:
  struct CloseConverter {
    void operator()(iconv_t converter) const { iconv_close(converter); }
  };

  std::optional<Line> next_untrimmed();
  bool read_more();
  size_t read_utf16();

  const File& file_;
  size_t max_line_bytes_;
  std::unique_ptr<void, CloseConverter> utf16_;
  int64_t read_ = 0;  // bytes of the file
  std::string buffer_;
  size_t start_ = 0;  // of the next line, in the buffer
  int64_t lines_ = 0;
};

}  // namespace strait::batch
