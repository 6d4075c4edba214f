#pragma once

#include <memory>
#include <utility>

#include "backend/backend.h"

namespace strait {

// Passes every call on to a real back end. A test overrides the ones that it meddles with.
class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::unique_ptr<Backend> real) : real_(std::move(real)) {}

  void submit(const Step& step) override { real_->submit(step); }
  const StepResult& collect() override { return real_->collect(); }
  std::vector<double> profile(const Step& step) override { return real_->profile(step); }
  Ceilings measure_ceilings() override { return real_->measure_ceilings(); }
  void read_arena(int64_t offset, std::span<std::byte> target) override {
    real_->read_arena(offset, target);
  }
  void poison(bool cache_too) override { real_->poison(cache_too); }

 private:
  std::unique_ptr<Backend> real_;
};

}  // namespace strait
