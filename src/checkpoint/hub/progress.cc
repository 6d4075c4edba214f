#include "checkpoint/hub/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <indicators/progress_bar.hpp>
#include <iostream>

namespace strait::hub {

namespace option = indicators::option;

Progress::Progress(uint64_t present, uint64_t total, Format format)
    : present_(present), total_(total), format_(format) {
  if (!::isatty(STDERR_FILENO)) return;
  bar_ = std::make_unique<indicators::ProgressBar>(option::BarWidth{24}, option::MaxProgress{total},
                                                   option::Stream{std::cerr});
}

// So that an error or the model's first words start on a clean line.
Progress::~Progress() { erase(); }

void Progress::erase() const {
  if (bar_) std::cerr << "\r\033[K";
}

void Progress::update(uint64_t done) {
  if (!bar_ || done < present_ || done >= total_) return;
  const Clock::time_point now = Clock::now();
  if (now - drawn_ < std::chrono::milliseconds(100)) return;
  drawn_ = now;

  const double rate = (done - present_) / std::chrono::duration<double>(now - start_).count();
  std::string text = fmt::format("{:>8} of {}", format_(done), format_(total_));
  if (rate > 0) {
    const auto seconds_left = static_cast<uint64_t>((total_ - done) / rate);
    text += fmt::format("  {:>8}/s  {:>3}:{:02} left", format_(rate), seconds_left / 60,
                        seconds_left % 60);
  }
  bar_->set_option(option::PostfixText{text});
  bar_->set_progress(done);
}

std::string format_size(double bytes) {
  if (bytes < 1e6) return fmt::format("{:.1f} kB", bytes / 1e3);
  if (bytes < 1e9) return fmt::format("{:.1f} MB", bytes / 1e6);
  return fmt::format("{:.2f} GB", bytes / 1e9);
}

}  // namespace strait::hub
