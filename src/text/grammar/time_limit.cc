#include "text/grammar/time_limit.h"

#include <cstdint>
#include <ctime>
#include <utility>

#include "base/error.h"

namespace strait::grammar {
namespace {

thread_local TimeLimit* current_limit = nullptr;

TimeLimit::Seconds read(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

TimeLimit::TimeLimit(Seconds limit, const char* complaint)
    : complaint_(complaint),
      thread_deadline_(read(CLOCK_THREAD_CPUTIME_ID) + limit),
      next_check_(read(CLOCK_MONOTONIC_COARSE) + limit),
      outer_(std::exchange(current_limit, this)) {}

TimeLimit::~TimeLimit() { current_limit = outer_; }

TimeLimit::Seconds TimeLimit::left() const {
  return thread_deadline_ - read(CLOCK_THREAD_CPUTIME_ID);
}

// The thread's own time counts, so that a busy machine fails no request. It costs a system call to
// read, and cannot run out before the wall clock does.
void TimeLimit::check() {
  const Seconds now = read(CLOCK_MONOTONIC_COARSE);
  if (now < next_check_) return;
  const Seconds remaining = left();
  if (remaining <= Seconds::zero()) throw Error(complaint_);
  next_check_ = now + remaining;
}

// xgrammar has no way to interrupt it, but all its long loops call EarleyParser::Advance for each
// byte. The linker's --wrap sends those calls through here.
bool advance(void* parser, uint8_t byte, bool debug) asm("__real_" XGRAMMAR_ADVANCE);
bool advance_in_time(void* parser, uint8_t byte, bool debug) asm("__wrap_" XGRAMMAR_ADVANCE);

bool advance_in_time(void* parser, uint8_t byte, bool debug) {
  if (current_limit != nullptr) current_limit->check();
  return advance(parser, byte, debug);
}

}  // namespace strait::grammar
