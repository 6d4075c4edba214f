#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>

namespace strait::server {

// Logs each notice once. Requests choose the texts, so their number and length are bounded.
class Notices {
 public:
  explicit Notices(std::function<void(std::string_view)> log) : log_(std::move(log)) {}

  // For any thread.
  void add(std::string_view text) {
    const std::string line = "notice: " + std::string(text.substr(0, kMostBytes));
    const std::scoped_lock lock(mutex_);
    if (seen_.size() < kMostNotices && seen_.insert(line).second) log_(line);
  }

 private:
  static constexpr size_t kMostNotices = 256;
  static constexpr size_t kMostBytes = 300;

  std::function<void(std::string_view)> log_;
  std::mutex mutex_;
  std::set<std::string> seen_;
};

}  // namespace strait::server
