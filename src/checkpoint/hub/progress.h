#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

namespace indicators {
class ProgressBar;
}

namespace strait::hub {

// Draws a bar on standard error if that is a terminal, and nothing otherwise.
class Progress {
 public:
  // `present` bytes of `total` are there from the start, and do not count towards the rate.
  Progress(uint64_t present, uint64_t total);
  ~Progress();

  void update(uint64_t done);

 private:
  using Clock = std::chrono::steady_clock;

  std::unique_ptr<indicators::ProgressBar> bar_;
  uint64_t present_;
  uint64_t total_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_ = start_;
};

// "269.1 MB"
std::string format_size(double bytes);

}  // namespace strait::hub
