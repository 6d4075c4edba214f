#include "text/jinja/work.h"

#include <ctime>

#include "base/error.h"

namespace strait::jinja {
namespace {

constexpr size_t kMaxWork = size_t{1} << 30;
// A few operations cost more than they are charged, so the clock is read now and then too.
constexpr double kMaxSeconds = 10;
constexpr size_t kWorkBetweenClockReads = size_t{1} << 16;

thread_local WorkLimit* current_limit = nullptr;

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

}  // namespace

WorkLimit::WorkLimit()
    : next_check_(kWorkBetweenClockReads), deadline_(thread_seconds() + kMaxSeconds) {
  current_limit = this;
}

WorkLimit::~WorkLimit() { current_limit = nullptr; }

void WorkLimit::check() {
  next_check_ = work_ + kWorkBetweenClockReads;
  if (work_ > kMaxWork) fail("it passes the limit on work for one conversation");
  if (thread_seconds() > deadline_) fail("it runs for more than {} seconds", kMaxSeconds);
}

void charge_work(size_t work) {
  if (current_limit != nullptr) current_limit->charge(work);
}

}  // namespace strait::jinja
