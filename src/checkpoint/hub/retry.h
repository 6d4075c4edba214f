#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>

#include "checkpoint/hub/http.h"

namespace strait::hub {

// Repeats an action that throws TransientError, with growing pauses, until it has failed
// kMaxFailures times in a row.
class Retry {
 public:
  template <class Action>
  auto run(const Action& action) {
    for (;;) {
      try {
        return action();
      } catch (const TransientError& error) {
        if (++failures_ == kMaxFailures || error.retry_after > kLongestPause) throw;
        if (error.retry_after.count() > 0) {
          fmt::print(stderr, "The hub asks for a pause of {} s\n", error.retry_after.count());
        }
        std::this_thread::sleep_for(std::max<std::chrono::milliseconds>(
            kFirstPause * (1 << (failures_ - 1)), error.retry_after));
      }
    }
  }

  // A long download may break any number of times, as long as it gets further each time.
  void note_progress() { failures_ = 0; }

 private:
  static constexpr int kMaxFailures = 5;
  static constexpr std::chrono::milliseconds kFirstPause{250};
  static constexpr std::chrono::seconds kLongestPause{60};

  int failures_ = 0;
};

}  // namespace strait::hub
