#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/refusal.h"
#include "server/batch/file.h"
#include "server/batch/request_file.h"

namespace strait::batch {

struct Result {
  size_t request = 0;
  int64_t line = 0;                // of the input
  std::string custom_id = "null";  // as JSON
  std::string body;                // of the response
  std::optional<Refusal> refusal;
};

// A batch's output, which is also all of its state: a result's id holds its request's key, so no
// second file can disagree with it. Results are appended as they come, and put in the input's order
// at the end.
class ResultFile {
 public:
  // Opens or creates the file and locks it, changing nothing in it. It fails unless the file holds
  // only results of these requests under this `setup`, and gives `found` the custom_id of each
  // that has succeeded. `requests` outlives it.
  ResultFile(const std::string& path, const RequestFile& requests, std::string_view setup,
             const std::function<void(std::string_view custom_id)>& found);

  // Whether the request has a result that stays. Another thread may ask about one that is not
  // added.
  bool has(size_t request) const { return places_[request].size > 0; }

  // Drops failures and torn lines of earlier runs, whose requests run again. Comes before add().
  void drop_leftovers();
  void add(const Result& result);
  // After this, what was added survives a kill. A failure leaves only whole lines.
  void flush();
  void finish();

 private:
  struct Place {
    int64_t offset = 0;
    int64_t size = 0;  // without the newline
  };

  void read_earlier(const std::function<void(std::string_view)>& found);
  void rewrite();

  const RequestFile& requests_;
  File file_;
  std::string id_prefix_;
  std::vector<Place> places_;  // by request
  int64_t size_ = 0;
  std::string unwritten_;
  std::chrono::steady_clock::time_point synced_ = std::chrono::steady_clock::now();
};

}  // namespace strait::batch
