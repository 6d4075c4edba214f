#include "ops/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace strait {
namespace {

struct RowError {
  double relative = 0;  // over the finite elements
  int64_t not_finite = 0;
  bool has_wild_element = false;
  std::vector<int64_t> columns;  // those that are beyond the tolerance
};

RowError measure(const Comparison& comparison, int64_t row) {
  const reference::Floats got = comparison.got[row];
  const reference::Floats want = comparison.want[row];
  const auto width = static_cast<double>(want.size());
  double squares = 0;
  for (const double element : want) squares += element * element;
  const double scale = std::max({std::sqrt(squares / width), comparison.least_scale, 1e-30});

  RowError error;
  for (int64_t i = 0; i < std::ssize(want); ++i) {
    const double difference = std::abs(double{got[i]} - want[i]);
    const double allowed = comparison.tolerance * std::max<double>(scale, std::abs(want[i]));
    if (difference > 2 * allowed || !std::isfinite(difference)) error.columns.push_back(i);
    if (!std::isfinite(difference)) {
      ++error.not_finite;
      continue;
    }
    error.has_wild_element |= difference > kElementTolerances * allowed;
    error.relative += difference * difference;
  }
  error.relative = std::sqrt(error.relative / width) / scale;
  return error;
}

// "3 of 64 (0-1,9)"
std::string describe_set(const std::vector<int64_t>& sorted, int64_t total) {
  constexpr int kMaxRanges = 5;
  std::string ranges;
  int count = 0;
  for (size_t first = 0, last = 0; first < sorted.size(); first = ++last) {
    while (last + 1 < sorted.size() && sorted[last + 1] == sorted[last] + 1) ++last;
    if (count++ == kMaxRanges) {
      ranges += fmt::format("...{}", sorted.back());
      break;
    }
    ranges += fmt::format("{}{}", first == 0 ? "" : ",", sorted[first]);
    if (last > first) ranges += fmt::format("-{}", sorted[last]);
  }
  return fmt::format("{} of {} ({})", sorted.size(), total, ranges);
}

// The factor that best explains `got` shows a missing scale; 0 shows unrelated numbers.
double best_factor(reference::Floats got, reference::Floats want) {
  double product = 0;
  double squares = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    product += double{got[i]} * want[i];
    squares += double{want[i]} * want[i];
  }
  return product / squares;
}

}  // namespace

std::optional<std::string> describe_mismatch(const Comparison& comparison) {
  std::vector<int64_t> bad_rows;
  std::vector<int64_t> first_columns;
  double worst = 0;
  int64_t worst_row = 0;
  int64_t not_finite = 0;
  int64_t zeros = 0;
  for (const int64_t row : comparison.rows) {
    RowError error = measure(comparison, row);
    if (error.relative <= comparison.tolerance && error.not_finite == 0 &&
        !error.has_wild_element) {
      continue;
    }
    if (bad_rows.empty()) first_columns = std::move(error.columns);
    if (bad_rows.empty() || error.relative > worst) {
      worst = error.relative;
      worst_row = row;
    }
    bad_rows.push_back(row);
    not_finite += error.not_finite;
    zeros += std::ranges::count(comparison.got[row], 0.0F);
  }
  if (bad_rows.empty()) return std::nullopt;

  const reference::Floats got = comparison.got[bad_rows.front()];
  const reference::Floats want = comparison.want[bad_rows.front()];
  std::string samples;
  const size_t shown = std::min<size_t>(first_columns.size(), 4);
  for (size_t i = 0; i < shown; ++i) {
    const int64_t column = first_columns[i + 1 < shown ? i : first_columns.size() - 1];
    samples += fmt::format(" [{}]{:.5g}/{:.5g}", column, got[column], want[column]);
  }
  return fmt::format(
      "error {:.2g} (limit {:.1g}) at row {}; rows {}, with {} NaN and {} zeros; first {}: "
      "factor {:.3g}, columns {}, got/want{}",
      worst, comparison.tolerance, worst_row, describe_set(bad_rows, std::ssize(comparison.rows)),
      not_finite, zeros, comparison.name_row(bad_rows.front()), best_factor(got, want),
      describe_set(first_columns, comparison.want.width), samples);
}

}  // namespace strait
