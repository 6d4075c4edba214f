#pragma once

#include <chrono>

namespace strait::grammar {

// While it lives, xgrammar throws an Error once this thread has worked for too long. No limit on a
// grammar's size could do that: `root ::= root root | [^]` gets slower with each token.
class TimeLimit {
 public:
  using Seconds = std::chrono::duration<double>;

  // `complaint` is the message of the Error, and outlives the limit.
  TimeLimit(Seconds limit, const char* complaint);
  ~TimeLimit();
  TimeLimit(const TimeLimit&) = delete;
  TimeLimit& operator=(const TimeLimit&) = delete;

  Seconds left() const;
  void check();

 private:
  const char* complaint_;
  Seconds thread_deadline_;
  Seconds next_check_;
  TimeLimit* outer_;
};

}  // namespace strait::grammar
