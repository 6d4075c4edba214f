// Keeps memory busy while a few rows go through quantised strips.

namespace strait::cpu::HWY_NAMESPACE {

inline constexpr int kStripVectors = kStripWidth / kLanes;

// A panel's strips, which are read side by side.
using Streams = std::array<const std::byte*, kPanelStrips>;

// Prefetches both strips side by side, however the arithmetic goes through them. Each has its own
// instructions: one that went from strip to strip would train the processor's stride prefetcher to
// fetch past them, which costs a third to a half of the bandwidth on Zen 5.
template <int kBytes>
class StreamPrefetcher {
 public:
  HWY_INLINE StreamPrefetcher(const Streams& streams, int64_t offset)
      : strips_(streams), offset_(offset) {}

  // By kBytes in all.
  HWY_INLINE void advance() {
    constexpr int kShare = ceil_div(kBytes, kPanelStrips);
    HWY_UNROLL(16)
    for (int i = 0; i < kShare; i += kLineBytes) {
      HWY_UNROLL(2)
      for (const std::byte* strip : strips_) hwy::Prefetch(strip + offset_ + i);
    }
    offset_ += kShare;
  }

 private:
  Streams strips_;
  int64_t offset_;
};

}  // namespace strait::cpu::HWY_NAMESPACE
