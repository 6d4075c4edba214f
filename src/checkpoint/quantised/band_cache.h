#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace strait {

// What a band of a matrix's rows have in common, made once for the threads that read them. A load
// reads each row once, so a band is dropped when as many rows as it has were asked for.
template <class Shared>
class BandCache {
 public:
  // For `taken` rows of the band that starts at row `first` and has `rows`.
  template <class Make>
  std::shared_ptr<const Shared> get(int64_t first, int64_t rows, int64_t taken, const Make& make) {
    std::shared_ptr<Band> band;
    {
      const std::scoped_lock lock(mutex_);
      std::shared_ptr<Band>& kept = bands_[first];
      if (!kept) kept = std::make_shared<Band>();
      band = kept;
      band->taken += taken;
      if (band->taken >= rows) bands_.erase(first);
    }
    const std::scoped_lock lock(band->mutex);
    if (!band->shared) band->shared = std::make_shared<const Shared>(make());
    return band->shared;
  }

 private:
  struct Band {
    int64_t taken = 0;
    std::mutex mutex;
    std::shared_ptr<const Shared> shared;
  };

  std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<Band>> bands_;
};

}  // namespace strait
