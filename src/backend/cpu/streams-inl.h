// Keeps memory busy while a single row goes through quantised strips.

namespace strait::cpu::HWY_NAMESPACE {

inline constexpr int kStripVectors = kStripWidth / kLanes;

// How many bytes past the block that comes next the prefetches are.
inline constexpr int kPackedLead = 512;

// The strips that are read side by side: kStreams, or the two of a last panel.
struct Streams {
  Streams(const Strips& all, int first) : count(std::min(kStreams, all.count - first)) {
    for (int i = 0; i < kStreams; ++i) strips[i] = all[first + i % count];
  }
  const std::byte* operator[](int index) const { return strips[index]; }

  int count;
  std::array<const std::byte*, kStreams> strips;
};

// Prefetches all the strips side by side, however the arithmetic goes through them. Each has its
// own instructions: one that went from strip to strip would train the processor's stride prefetcher
// to fetch a fifth, which costs a third of the bandwidth on Zen 5.
template <int kBytes>
class StreamPrefetcher {
 public:
  HWY_INLINE StreamPrefetcher(const Streams& streams, int64_t offset)
      : strips_(streams.strips), offset_(offset) {}

  // By kBytes in all.
  HWY_INLINE void advance() {
    constexpr int kShare = ceil_div(kBytes, kStreams);
    HWY_UNROLL(3)
    for (int i = 0; i < kShare; i += kLineBytes) {
      HWY_UNROLL(4)
      for (const std::byte* strip : strips_) hwy::Prefetch(strip + offset_ + i);
    }
    offset_ += kShare;
  }

 private:
  std::array<const std::byte*, kStreams> strips_;
  int64_t offset_;
};

}  // namespace strait::cpu::HWY_NAMESPACE
