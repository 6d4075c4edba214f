#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace strait::cpu {

// Runs numbered tasks on the calling thread and its helpers. Each thread starts on a contiguous
// share, which keeps its reads sequential, and then steals from the ends of the others' shares.
// A run waits for tasks and never for threads, so one that has taken none holds nobody up. One that
// loses its core after a take still holds those tasks, up to half of its share.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task below `tasks`. It must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    run(tasks, &body, [](const void* closure, int task, int thread) {
      (*static_cast<const Body*>(closure))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* closure, int task, int thread);

  struct alignas(8) Range {
    int32_t first;
    int32_t end;
  };
  struct alignas(128) Share {
    std::atomic<Range> range;

    // The tasks taken, which are none only if none is left.
    Range take(bool from_front);
  };

  void run(int tasks, const void* closure, Call call);
  void dismiss_helpers();
  void help(int thread);
  void work(int thread);

  std::vector<Share> shares_;
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_ = false;
  alignas(128) std::atomic<int> runs_ = 0;
  alignas(128) std::atomic<int> unfinished_ = 0;
  std::vector<std::jthread> helpers_;
};

}  // namespace strait::cpu
