#pragma once

#include <cstdint>
#include <vector>

namespace strait {

// A buffer that is in use from launch `first` to launch `last`, both included.
struct Lifetime {
  int64_t bytes = 0;
  int first = 0;
  int last = 0;
};

// Offsets at which no two buffers that are in use together overlap.
std::vector<int64_t> assign_offsets(const std::vector<Lifetime>& buffers);

}  // namespace strait
