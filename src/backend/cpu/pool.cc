#include "backend/cpu/pool.h"

#include <hwy/cache_control.h>

#include <chrono>
#include <numeric>

#include "base/error.h"

namespace strait::cpu {
namespace {

// Spins for as long as the gaps between ops and between steps last, and then sleeps.
int await_change(const std::atomic<int>& value, int old) {
  constexpr std::chrono::microseconds kSpin(300);
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  for (int spins = 1; value.load(std::memory_order_acquire) == old; ++spins) {
    hwy::Pause();
    // Where threads outnumber cores, one that has a task may be waiting for this core.
    if (spins % 256 == 0) std::this_thread::yield();
    if (spins % 32 == 0 && std::chrono::steady_clock::now() > deadline) value.wait(old);
  }
  return value.load(std::memory_order_acquire);
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      helpers_.emplace_back([this, thread] { help(thread); });
    }
  } catch (const std::exception& error) {
    dismiss_helpers();
    fail("cannot start {} threads ({}); lower --threads, or free some memory", threads,
         error.what());
  }
}

Pool::~Pool() { dismiss_helpers(); }

void Pool::dismiss_helpers() {
  stopping_ = true;
  ++runs_;
  runs_.notify_all();
}

// Each exchange waits for the stores before it, so the owner takes half of what is left at a time.
Pool::Range Pool::Share::take(bool from_front) {
  Range left = range.load(std::memory_order_relaxed);
  while (left.first < left.end) {
    const int32_t cut = from_front ? std::midpoint(left.end, left.first) : left.end - 1;
    const Range front{left.first, cut};
    const Range back{cut, left.end};
    if (range.compare_exchange_weak(left, from_front ? back : front))
      return from_front ? front : back;
  }
  return left;
}

void Pool::run(int tasks, const void* closure, Call call) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(closure, task, 0);
    return;
  }
  closure_ = closure;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto start = [&](int64_t thread) {
    return static_cast<int32_t>((tasks * thread + threads() - 1) / threads());
  };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].range.store({start(thread), start(thread + 1)}, std::memory_order_release);
  }
  ++runs_;
  runs_.notify_all();
  work(0);
  for (int left = unfinished_; left != 0;) left = await_change(unfinished_, left);
}

void Pool::help(int thread) {
  for (int seen = 0; !stopping_;) {
    work(thread);
    seen = await_change(runs_, seen);
  }
}

// A thread may arrive late, even in a later run. It reads the closure only while it holds a task
// that it has not reported, and until then that task's run cannot end.
void Pool::work(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    Share& share = shares_[(thread + offset) % threads()];
    for (Range taken; taken = share.take(offset == 0), taken.first < taken.end;) {
      for (int task = taken.first; task < taken.end; ++task, ++done) call_(closure_, task, thread);
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) unfinished_.notify_one();
}

}  // namespace strait::cpu
