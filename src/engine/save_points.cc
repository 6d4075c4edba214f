#include "engine/save_points.h"

#include <algorithm>
#include <bit>

namespace strait {
namespace {

// A prompt that has this many tokens past its last fork is saved in case it comes again.
constexpr int kLeastWorthRepeating = 128;

constexpr int kLeastGridStride = 2048;
constexpr int kMostGridPoints = 8;

}  // namespace

void SavePoints::choose(int prompt, int resumed, int parting, std::span<const int> forks) {
  points_.clear();
  resumed_ = resumed;
  const auto offer = [&](int length) {
    if (length > resumed) add(length);
  };
  for (const int fork : forks) offer(fork);

  // The last token of a prompt always runs, since the reply is sampled from its row.
  const int repeat = prompt - 1;
  if (parting >= kLeastWorthSaving && (parting - resumed >= kFewTokens || parting == repeat)) {
    offer(parting);
  }
  const std::span<const Point> earlier = between(0, repeat);
  if (repeat - (earlier.empty() ? resumed : earlier.back().length) >= kLeastWorthRepeating) {
    offer(repeat);
  }

  const auto tip = std::find_if(points_.rbegin(), points_.rend(), [&](const Point& point) {
    return describe(point).role != StateRole::kSpare;
  });
  if (tip != points_.rend()) {
    tip->role = StateRole::kTip;
    tip_ = tip->length;
  } else {
    tip_ = resumed > 0 && !forks.empty() ? resumed : INT32_MAX;
  }

  const int stride = std::max<int>(kLeastGridStride, std::bit_ceil(1U * prompt / kMostGridPoints));
  const int clearance = stride / 4;
  for (int length = stride; length < prompt - clearance; length += stride) {
    if (length > resumed + clearance && between(length - clearance, length + clearance).empty()) {
      add(length).role = StateRole::kWaypoint;
    }
  }
}

std::span<const SavePoints::Point> SavePoints::between(int from, int to) const {
  return {std::ranges::upper_bound(points_, from, {}, &Point::length),
          std::ranges::upper_bound(points_, to, {}, &Point::length)};
}

SavedState SavePoints::describe(const Point& point) const {
  // A spare may never be saved, so it makes no spare of the point after it.
  const auto is_spare = [](const Point& later, int earlier) {
    return later.length - earlier < kFewTokens && later.role != StateRole::kTip;
  };
  int before = resumed_;
  for (const Point& earlier : std::span(points_.data(), &point)) {
    if (!is_spare(earlier, before)) before = earlier.length;
  }
  const int gap = point.length - before;
  const bool spare = is_spare(point, before);
  return {.role = spare ? StateRole::kSpare : point.role, .length = point.length, .gap = gap};
}

SavedState SavePoints::describe_end(int length, int before, bool will_return) const {
  // A fork is a better guess at where a conversation goes on, as templates may rewrite the reply.
  const bool is_tip = will_return || length <= tip_;
  const int gap = length - (is_tip ? before : std::max(before, tip_));
  const StateRole role = is_tip ? StateRole::kTip : StateRole::kFork;
  return {.role = gap < kFewTokens ? StateRole::kSpare : role, .length = length, .gap = gap};
}

SavePoints::Point& SavePoints::add(int length) {
  const auto place = std::ranges::lower_bound(points_, length, {}, &Point::length);
  if (place != points_.end() && place->length == length) return *place;
  return *points_.insert(place, {length});
}

}  // namespace strait
