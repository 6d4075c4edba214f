#include "server/batch/result_file.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <numeric>

#include "server/api.h"
#include "server/api/json_writer.h"
#include "server/batch/hash.h"

namespace strait::batch {
namespace {

// What add() writes around the parts of a result that a later run reads. An id is "strait-", the
// setup's hash, a dash and the request's key.
constexpr std::string_view kOpening = R"({"id":"strait-)";
constexpr std::string_view kBeforeCustomId = R"(","custom_id":)";
constexpr std::string_view kAfterCustomId = R"(,"response":{"status_code":200,)";
constexpr std::string_view kClosing = R"(,"error":null})";

constexpr size_t kWriteBytes = 1 << 20;
constexpr std::chrono::seconds kSyncInterval{5};  // the most work that a power cut costs

// A kill can cut a line anywhere, and a power cut can leave zeros in place of its end.
bool is_own(const Line& line) {
  const std::string_view start = line.text.substr(0, line.text.find('\0'));
  if (start.starts_with(kOpening)) return true;
  return !line.ended && (line.number > 1 || !start.empty()) && kOpening.starts_with(start);
}

struct Success {
  std::string_view id;
  std::string_view custom_id;
};

// A line is ended only once it is whole, so only one that is not needs parsing.
std::optional<Success> read_success(const Line& line) {
  const std::string_view text = line.text;
  const size_t id = kOpening.rfind('"') + 1;
  const size_t id_end = text.find(kBeforeCustomId);
  const size_t custom_id_end = text.find(kAfterCustomId, id_end);
  if (custom_id_end == std::string_view::npos || !text.ends_with(kClosing) ||
      text.find('\0') != std::string_view::npos || !(line.ended || Json::accept(text))) {
    return std::nullopt;
  }
  return Success{text.substr(id, id_end - id),
                 text.substr(0, custom_id_end).substr(id_end + kBeforeCustomId.size())};
}

// Finds the first request with a key.
class KeyIndex {
 public:
  explicit KeyIndex(std::span<const uint64_t> keys) : keys_(keys), sorted_(keys.size()) {
    std::iota(sorted_.begin(), sorted_.end(), 0);
    std::ranges::sort(sorted_, {},
                      [&](size_t request) { return std::pair(keys[request], request); });
  }

  std::optional<size_t> find(std::string_view digits) const {
    uint64_t key = 0;
    std::from_chars(digits.begin(), digits.end(), key, 16);
    const auto found =
        std::ranges::lower_bound(sorted_, key, {}, [&](size_t request) { return keys_[request]; });
    return found != sorted_.end() && keys_[*found] == key ? std::optional(*found) : std::nullopt;
  }

 private:
  std::span<const uint64_t> keys_;
  std::vector<size_t> sorted_;
};

File open_results(const std::string& path, const RequestFile& requests) {
  if (requests.file().is_at(path)) fail("{} is the input too; name another output file", path);
  File file(path, O_RDWR | O_CREAT | O_APPEND);
  // The other run may have put a new file in its place just before it let go.
  if (!file.try_lock() || !file.is_at(path)) {
    fail("another run is writing {}; wait for it, or name another output file", path);
  }
  return file;
}

}  // namespace

ResultFile::ResultFile(const std::string& path, const RequestFile& requests, std::string_view setup,
                       const std::function<void(std::string_view)>& found)
    : requests_(requests),
      file_(open_results(path, requests)),
      id_prefix_(fmt::format("strait-{:08x}-", stable_hash(setup) >> 32)),
      places_(requests.keys().size()),
      size_(file_.status().st_size) {
  if (size_ > 0) read_earlier(found);
}

void ResultFile::read_earlier(const std::function<void(std::string_view)>& found) {
  const KeyIndex index(requests_.keys());
  for (LineReader lines(file_, SIZE_MAX); const auto line = lines.next();) {
    const auto refuse = [&](std::string_view cause, std::string_view remedy) {
      fail("line {} of {} {}; {}, or name another output file", line->number, file_.path(), cause,
           remedy);
    };
    if (lines.is_utf16() || !is_own(*line)) {
      refuse("is not a result as strait batch writes them", "move the file away");
    }
    const std::optional<Success> success = read_success(*line);
    if (!success) continue;
    if (!success->id.starts_with(id_prefix_)) {
      refuse("comes from another model, or from other flags that change its replies",
             "resume with the same");
    }
    const std::optional<size_t> request = index.find(success->id.substr(id_prefix_.size()));
    if (!request || has(*request)) {
      constexpr size_t kMostBytes = 100;
      refuse(fmt::format("answers the custom_id {}, {}", success->custom_id.substr(0, kMostBytes),
                         request ? "as an earlier line does"
                                 : "whose request has changed or is no longer in the input"),
             "delete that line");
    }
    places_[*request] = {line->offset, std::ssize(line->text)};
    found(success->custom_id);
  }
}

void ResultFile::drop_leftovers() {
  int64_t kept = 0;
  int64_t end = 0;
  for (const auto [offset, size] : places_) {
    if (size == 0) continue;
    kept += size + 1;
    end = std::max(end, offset + size + 1);
  }
  if (kept != end) return rewrite();
  // Only the tail goes, which needs no copy. The last newline may be missing, or a CRLF.
  std::string last;
  if (end == size_ && (end == 0 || (file_.read(end - 1, 1, last) == 1 && last == "\n"))) return;
  file_.truncate(std::max<int64_t>(end - 1, 0));
  if (end > 0) file_.append("\n");
  size_ = end;
}

void ResultFile::add(const Result& result) {
  const size_t start = unwritten_.size();
  // Equal lines have one key, and only the first of them can succeed.
  const std::string id =
      fmt::format("{}{:016x}{}", id_prefix_, requests_.keys()[result.request],
                  result.refusal ? fmt::format("-{}", result.line) : std::string());
  server::append_object(unwritten_, [&](server::JsonWriter& json) {
    json.field("id", id);
    json.key("custom_id").raw(result.custom_id);
    json.key("response").object([&] {
      json.field("status_code", result.refusal ? server::http_status(result.refusal->kind()) : 200);
      json.field("request_id", id);
      json.key("body").raw(result.body);
    });
    if (!result.refusal) return json.field("error", nullptr);
    json.key("error").object([&] {
      json.field("code", server::http_status(result.refusal->kind()) < 500 ? "invalid_request"
                                                                           : "server_error");
      json.field("message", result.refusal->what());
      json.field("line", result.line);
    });
  });
  places_[result.request] = {size_ + static_cast<int64_t>(start),
                             static_cast<int64_t>(unwritten_.size() - start)};
  unwritten_ += '\n';
}

void ResultFile::flush() {
  try {
    file_.append(unwritten_);
  } catch (const Error&) {
    const auto written = static_cast<size_t>(file_.status().st_size - size_);
    const size_t whole = std::string_view(unwritten_).substr(0, written).rfind('\n') + 1;
    file_.truncate(size_ + static_cast<int64_t>(whole));
    throw;
  }
  size_ += std::ssize(unwritten_);
  unwritten_.clear();
  if (const auto now = std::chrono::steady_clock::now(); now - synced_ > kSyncInterval) {
    file_.sync();
    synced_ = now;
  }
}

void ResultFile::finish() {
  flush();
  if (!file_.is_at(file_.path())) {
    fail("{} was moved or deleted during the run; put it back and run the same command",
         file_.path());
  }
  std::ranges::is_sorted(places_, {}, &Place::offset) ? drop_leftovers() : rewrite();
  file_.sync();
}

// Leaves the results that have places, in the input's order.
void ResultFile::rewrite() {
  std::filesystem::path path = std::filesystem::canonical(file_.path());
  path.replace_filename(fmt::format(".{}.strait-sorting", path.filename().string()));
  std::filesystem::remove(path);  // left by a kill
  File copy(path, O_RDWR | O_CREAT | O_EXCL | O_APPEND);
  try {
    copy.try_lock();
    std::string text;
    size_ = 0;
    for (Place& place : places_) {
      if (place.size == 0) continue;
      if (std::cmp_less(file_.read(place.offset, place.size, text), place.size)) {
        fail("{} was cut short during the run; run the same command, which resumes", file_.path());
      }
      text += '\n';
      place.offset = std::exchange(size_, size_ + place.size + 1);
      if (text.size() >= kWriteBytes) copy.append(std::exchange(text, {}));
    }
    copy.append(text);
    copy.replace(file_);
  } catch (...) {
    std::filesystem::remove(path);
    throw;
  }
  file_ = std::move(copy);
}

}  // namespace strait::batch
