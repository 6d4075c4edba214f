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

// Prefetches kStreams strips in turn, however the arithmetic goes through them: memory is fastest
// when the requests of several streams are interleaved finely.
template <int kBytes>
class StreamPrefetcher {
 public:
  HWY_INLINE StreamPrefetcher(const Streams& streams, int64_t offset)
      : a_(streams[0] + offset),
        b_(streams[1] + offset),
        c_(streams[2] + offset),
        d_(streams[3] + offset) {}

  HWY_INLINE void advance() {
    HWY_UNROLL(9)
    for (int i = 0; i < kBytes; i += kLineBytes) hwy::Prefetch(a_ + i);
    a_ = std::exchange(b_, std::exchange(c_, std::exchange(d_, a_ + kBytes)));
  }

 private:
  static_assert(kStreams == 4);
  const std::byte *a_, *b_, *c_, *d_;
};

}  // namespace strait::cpu::HWY_NAMESPACE
