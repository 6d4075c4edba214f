#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

namespace indicators {
class ProgressBar;
}

namespace strait::hub {

// "269.1 MB"
std::string format_size(double bytes);

// Draws a bar on standard error if that is a terminal, and nothing otherwise.
class Progress {
 public:
  using Format = std::string (*)(double amount);

  // `present` of `total` is there from the start, and does not count towards the rate.
  Progress(uint64_t present, uint64_t total, Format format = format_size);
  ~Progress();

  bool is_shown() const { return bar_ != nullptr; }
  void update(uint64_t done);
  // Makes room for a line of text. The next update draws the bar again.
  void erase() const;

 private:
  using Clock = std::chrono::steady_clock;

  std::unique_ptr<indicators::ProgressBar> bar_;
  uint64_t present_;
  uint64_t total_;
  Format format_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_;
};

}  // namespace strait::hub
