#pragma once

#include <string_view>
#include <vector>

#include "plan/launch.h"
#include "plan/plan.h"

namespace strait {

// Walks a plan's ops and groups them into launches. The devices' kernel choices are written with
// it.
class Fuser {
 public:
  explicit Fuser(Plan& plan) : Fuser(plan, plan.ops) {}
  Fuser(Plan& plan, std::vector<Op> ops) : plan_(plan), ops_(std::move(ops)) {}

  bool done() const { return next_ == ops_.size(); }

  // The op `ahead` places after the first that has no launch yet, if it has this type.
  template <class T>
  const T* peek(size_t ahead = 0) const {
    return next_ + ahead < ops_.size() ? std::get_if<T>(&ops_[next_ + ahead]) : nullptr;
  }

  // Whether the coming ops have these types.
  template <class... Ts>
  bool sees(size_t ahead = 0) const {
    return (peek<Ts>(ahead++) && ...);
  }

  // Gives the next `count` ops to a kernel. After a launch for short sequences the same ops come
  // again, for the long ones.
  void take(std::string_view kernel, size_t count, RowSet rows = RowSet::kAll) {
    const auto first = ops_.begin() + static_cast<ptrdiff_t>(next_);
    launches_.push_back({kernel, {first, first + static_cast<ptrdiff_t>(count)}, rows});
    if (rows != RowSet::kShort) next_ += count;
  }

  // Gives the last launch a buffer of its own.
  ValueId add_scratch(Value value) {
    value.role = Role::kScratch;
    return share_scratch(plan_.add(std::move(value)));
  }

  // Lets the last launch read an earlier one's buffer.
  ValueId share_scratch(ValueId value) { return launches_.back().scratch.emplace_back(value); }

  // Has the last launch pass a value on through memory, though it makes and reads it.
  void relay(ValueId value) { launches_.back().relayed.push_back(value); }

  const Plan& plan() const { return plan_; }
  std::vector<Launch> launches() && { return std::move(launches_); }

 private:
  Plan& plan_;
  std::vector<Op> ops_;
  size_t next_ = 0;
  std::vector<Launch> launches_;
};

}  // namespace strait
