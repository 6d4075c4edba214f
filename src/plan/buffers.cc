#include "plan/buffers.h"

#include <algorithm>
#include <numeric>

namespace strait {

// The largest buffer goes first, and each takes the lowest gap that fits.
std::vector<int64_t> assign_offsets(const std::vector<Lifetime>& buffers) {
  std::vector<size_t> by_size(buffers.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater{}, [&](size_t i) { return buffers[i].bytes; });

  std::vector<int64_t> offsets(buffers.size());
  std::vector<size_t> placed;  // by offset
  for (const size_t i : by_size) {
    const Lifetime& buffer = buffers[i];
    int64_t offset = 0;
    for (const size_t other : placed) {
      if (buffers[other].last < buffer.first || buffer.last < buffers[other].first) continue;
      if (offset + buffer.bytes <= offsets[other]) break;
      offset = std::max(offset, offsets[other] + buffers[other].bytes);
    }
    offsets[i] = offset;
    placed.insert(
        std::ranges::upper_bound(placed, offset, {}, [&](size_t j) { return offsets[j]; }), i);
  }
  return offsets;
}

}  // namespace strait
