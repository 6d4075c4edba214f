#pragma once

#include <cstddef>

namespace strait::jinja {

// Limits the work of the rendering that runs on this thread while it lives. Work is counted in
// bytes of text handled.
class WorkLimit {
 public:
  WorkLimit();
  ~WorkLimit();
  WorkLimit(const WorkLimit&) = delete;
  WorkLimit& operator=(const WorkLimit&) = delete;

  void charge(size_t work) {
    work_ += work;
    if (work_ >= next_check_) check();
  }

 private:
  void check();

  size_t work_ = 0;
  size_t next_check_;
  double deadline_;
};

// For an operation that may cost the product of its operands' sizes, before it starts. Outside a
// rendering it does nothing.
void charge_work(size_t work);

}  // namespace strait::jinja
