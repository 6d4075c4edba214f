#include "backend/reference/maths.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "base/portable.h"

namespace strait::reference {

float dot(Floats a, Floats b) {
  // Independent sums, which a compiler may keep in vectors.
  constexpr size_t kLanes = 16;
  std::array<float, kLanes> sums{};
  size_t i = 0;
  for (; i + kLanes <= a.size(); i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  float total = 0;
  for (const float sum : sums) total += sum;
  for (; i < a.size(); ++i) total += a[i] * b[i];
  return total;
}

void add_scaled(std::span<float> sum, float factor, Floats x) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * x[i];
}

void softmax(std::span<float> scores) {
  const float highest = std::ranges::max(scores);
  double total = 0;
  for (float& score : scores) {
    score = std::exp(score - highest);
    total += score;
  }
  for (float& score : scores) score = static_cast<float>(score / total);
}

Table multiply(const Table& matrix, const Table& x) {
  constexpr int64_t kBlock = 16;  // rows of the matrix, which stay in cache while x goes by
  Table result(x.rows, matrix.rows);
  parallel_for(ceil_div(matrix.rows, kBlock), x.rows * std::ssize(matrix.data), [&](int64_t block) {
    const int64_t end = std::min(matrix.rows, (block + 1) * kBlock);
    for (int64_t row = 0; row < x.rows; ++row) {
      for (int64_t i = block * kBlock; i < end; ++i) result[row][i] = dot(matrix[i], x[row]);
    }
  });
  return result;
}

void parallel_for(int64_t count, int64_t work, const std::function<void(int64_t)>& body) {
  constexpr int64_t kWorkOfAThread = 1 << 20;
  static const int64_t cores = std::thread::hardware_concurrency();
  std::atomic<int64_t> next = 0;
  const auto drain = [&] {
    for (int64_t index = next++; index < count; index = next++) body(index);
  };
  std::vector<std::jthread> others;
  while (std::ssize(others) + 1 < std::min({cores, count, work / kWorkOfAThread})) {
    others.emplace_back(drain);
  }
  drain();
}

}  // namespace strait::reference
