// What the threads reach on loops that do nothing else.

namespace strait::cpu::HWY_NAMESPACE {

// The median of a few runs, as the times that are set against it are.
template <class Body>
double median_seconds(Pool& pool, int tasks, const Body& body) {
  using Clock = std::chrono::steady_clock;
  std::array<Clock::duration, 5> runs;
  for (Clock::duration& run : runs) {
    const Clock::time_point start = Clock::now();
    pool.run(tasks, body);
    run = Clock::now() - start;
  }
  std::ranges::sort(runs);
  return std::chrono::duration<double>(runs[runs.size() / 2]).count();
}

inline double read_rate(Pool& pool, std::span<const std::byte> memory) {
  constexpr size_t kMostBytes = size_t{1} << 30;
  constexpr size_t kStreams = 2;  // one alone would not keep a core's prefetchers busy
  constexpr int kLead = 2048;
  const int tasks = 16 * pool.threads();
  const size_t lines = std::min(memory.size(), kMostBytes) / kLineBytes / tasks / kStreams;
  const double seconds = median_seconds(pool, tasks, [&](int task, int) {
    const std::byte* first = memory.data() + task * kStreams * lines * kLineBytes;
    int sum = 0;
    for (size_t line = 0; line < lines; ++line) {
      HWY_UNROLL(4)
      for (size_t stream = 0; stream < kStreams; ++stream) {
        const std::byte* address = first + (stream * lines + line) * kLineBytes;
        hwy::Prefetch(address + kLead);
        sum += static_cast<int>(*address);
      }
    }
    hwy::PreventElision(sum);
  });
  return static_cast<double>(tasks * kStreams * lines * kLineBytes) / seconds;
}

// A layout's inner step on operands that never leave the L1 cache.
template <class Layout>
double multiply_rate(Pool& pool) {
  constexpr int kRepeats = 2000;
  const int tasks = 8 * pool.threads();
  const double seconds = median_seconds(pool, tasks, [](int, int) {
    constexpr int kDepth = kBlockDepth / 2;
    HWY_ALIGN const typename Layout::Element panel[kDepth * kPanelWidth] = {};
    HWY_ALIGN const typename Layout::Operand operands[kTileRows * kOperandStride] = {};
    HWY_ALIGN float sums[kTileRows * kPanelWidth] = {};
    constexpr int kTermBytes = kStripWidth * sizeof(panel[0]);
    const Tile tile{.weights = panel,
                    .strip_bytes = kDepth * kTermBytes,
                    .term_bytes = kTermBytes,
                    .depth = kDepth,
                    .operands = operands,
                    .sums = sums,
                    .sum_stride = kPanelWidth,
                    .resume = true};
    for (int repeat = 0; repeat < 2 * kRepeats; ++repeat) multiply_rows<Layout>(tile, kTileRows);
    hwy::PreventElision(sums[0]);
  });
  return 2.0 * tasks * kRepeats * kTileRows * kPanelWidth * kBlockDepth / seconds;
}

inline double int8_rate(Pool& pool) {
  constexpr int kRepeats = 50000;
  const int tasks = 8 * pool.threads();
  const double seconds = median_seconds(pool, tasks, [](int, int) { repeat_int8_dots(kRepeats); });
  return static_cast<double>(repeat_int8_dots(1)) * kRepeats * tasks / seconds;
}

inline Ceilings ceilings(Pool& pool, std::span<const std::byte> memory, const Plan& plan) {
  const DType dtype = plan.dtype;
  if (dtype == DType::kBF16 &&
      std::ranges::any_of(plan.weights, has_integer_codes, &Weight::format)) {
    return {read_rate(pool, memory), int8_rate(pool)};
  }
  const double plain = multiply_rate<PlainLayout<float>>(pool);
  return {read_rate(pool, memory),
          dtype == DType::kBF16 ? std::max(plain, multiply_rate<Bf16Layout>(pool)) : plain};
}

}  // namespace strait::cpu::HWY_NAMESPACE
