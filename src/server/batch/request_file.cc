#include "server/batch/request_file.h"

#include <fcntl.h>

#include "base/error.h"
#include "server/batch/hash.h"

namespace strait::batch {

RequestFile::RequestFile(const std::string& path, size_t max_line_bytes)
    : file_(path, O_RDONLY), reader_(file_, max_line_bytes) {
  bool has_object = false;
  for (LineReader lines(file_, max_line_bytes); const auto line = lines.next();) {
    if (line->number == 1 && line->text.find("}\r{") != std::string_view::npos) {
      fail("{} ends its lines with CR alone; save it with LF or CRLF", path);
    }
    keys_.push_back(stable_hash(line->text));
    has_object |= line->text.starts_with('{') && (line->text.ends_with('}') || line->too_long);
  }
  if (!has_object) {
    fail("no line of {} is a JSON object; save it as UTF-8 with one whole request a line", path);
  }
}

Line RequestFile::read(size_t request) {
  for (;;) {
    const std::optional<Line> line = reader_.next();
    if (!line || stable_hash(line->text) != keys_[next_]) fail_as_changed();
    if (next_++ == request) return *line;
  }
}

void RequestFile::read_to_end() {
  if (next_ < keys_.size()) read(keys_.size() - 1);
  if (reader_.next()) fail_as_changed();
}

void RequestFile::fail_as_changed() const {
  fail("{} has changed during the run; run the same command, which resumes", file_.path());
}

}  // namespace strait::batch
