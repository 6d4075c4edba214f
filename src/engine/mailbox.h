#pragma once

#include <algorithm>
#include <chrono>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/event.h"
#include "engine/request.h"

namespace strait {

// What the engine has to say of one choice.
struct Letter {
  enum class Kind : uint8_t { kStart, kPromptToken, kReplyToken };

  int choice = 0;
  Kind kind = Kind::kStart;
  Finish finish = Finish::kNotYet;
  int cached_tokens = 0;  // these two of a kStart
  std::chrono::steady_clock::time_point time;
  event::Token token;
  std::exception_ptr failure;  // of its filter
};

// Carries one query's letters from the engine's thread to their reader.
class Mailbox {
 public:
  explicit Mailbox(std::function<void()> wake) : wake_(std::move(wake)) {}

  // The engine's side. Letters wait on its desk, so that a step takes the lock and wakes the reader
  // at most once. True for the first letter since the last delivery.
  bool write(Letter letter) {
    desk_.push_back(std::move(letter));
    return desk_.size() == 1;
  }
  void deliver(const std::optional<std::string>& fault = std::nullopt) {
    const std::scoped_lock lock(mutex_);
    std::ranges::move(desk_, std::back_inserter(letters_));
    desk_.clear();
    if (fault) fault_ = fault;
    if (wake_ && !std::exchange(woken_, true)) wake_();
  }

  // The reader's side. Replaces `letters` with the new ones, and gives what stopped the engine
  // after them, if anything has.
  std::optional<std::string> collect(std::vector<Letter>& letters) {
    letters.clear();
    const std::scoped_lock lock(mutex_);
    letters.swap(letters_);
    woken_ = false;
    return fault_;
  }
  void close() {
    const std::scoped_lock lock(mutex_);
    wake_ = nullptr;
  }

 private:
  std::vector<Letter> desk_;

  std::mutex mutex_;
  std::vector<Letter> letters_;
  std::optional<std::string> fault_;
  std::function<void()> wake_;
  bool woken_ = false;
};

}  // namespace strait
