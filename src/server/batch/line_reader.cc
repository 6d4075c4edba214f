#include "server/batch/line_reader.h"

#include <algorithm>
#include <cerrno>

#include "base/error.h"

namespace strait::batch {
namespace {

constexpr size_t kBlockBytes = 256 << 10;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kBlank = " \t\r\x1A";  // Windows' `copy a+b` ends with the last

}  // namespace

LineReader::LineReader(const File& file, size_t max_line_bytes)
    : file_(file), max_line_bytes_(max_line_bytes) {
  std::string mark;
  file_.read(0, 2, mark);
  if (mark != "\xFF\xFE" && mark != "\xFE\xFF") return;
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (converter == reinterpret_cast<iconv_t>(-1)) {
    fail("{} is UTF-16, which this system's iconv lacks; save it as UTF-8", file_.path());
  }
  utf16_.reset(converter);
}

std::optional<Line> LineReader::next() {
  while (std::optional<Line> line = next_untrimmed()) {
    std::string_view& text = line->text;
    // Any line may have a mark, since files get joined.
    const size_t mark = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
    const size_t first = text.find_first_not_of(kBlank, mark);
    if (first == std::string_view::npos) {
      if (line->too_long) return line;
      continue;
    }
    text = text.substr(first, text.find_last_not_of(kBlank) + 1 - first);
    line->offset += static_cast<int64_t>(first);
    return line;
  }
  return std::nullopt;
}

std::optional<Line> LineReader::next_untrimmed() {
  size_t end = buffer_.find('\n', start_);
  while (end == std::string::npos) {
    buffer_.erase(0, start_);
    start_ = 0;
    if (buffer_.size() > max_line_bytes_) buffer_.resize(max_line_bytes_ + 1);
    const size_t searched = buffer_.size();
    if (!read_more()) break;
    end = buffer_.find('\n', searched);
  }
  if (start_ == buffer_.size()) return std::nullopt;

  const std::string_view text = std::string_view(buffer_).substr(start_, end - start_);
  const Line line{.text = text.substr(0, max_line_bytes_),
                  .number = ++lines_,
                  .offset = read_ - static_cast<int64_t>(buffer_.size() - start_),
                  .ended = end != std::string::npos,
                  .too_long = text.size() > max_line_bytes_};
  start_ = line.ended ? end + 1 : buffer_.size();
  return line;
}

bool LineReader::read_more() {
  const size_t taken = is_utf16() ? read_utf16() : file_.read(read_, kBlockBytes, buffer_);
  read_ += static_cast<int64_t>(taken);
  return taken > 0;
}

// Gives the bytes that it has used. A character that the block cuts is left for the next one.
size_t LineReader::read_utf16() {
  std::string block;
  size_t unread = file_.read(read_, kBlockBytes, block);
  size_t room = 2 * unread;
  buffer_.resize(buffer_.size() + room);
  char* from = block.data();
  char* to = buffer_.data() + buffer_.size() - room;
  while (iconv(utf16_.get(), &from, &unread, &to, &room) == SIZE_MAX && errno == EILSEQ) {
    *to++ = '\xFF';  // for half a surrogate pair; no UTF-8 has it, so only this line fails
    --room;
    from += 2;
    unread -= 2;
  }
  buffer_.resize(buffer_.size() - room);
  return block.size() - unread;
}

}  // namespace strait::batch
