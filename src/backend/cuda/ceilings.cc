#include "backend/cuda/ceilings.h"

#include "backend/cuda/kernels/kernels.h"
#include "backend/cuda/resources.h"

namespace strait::cuda {
namespace {

double seconds_for(const Gpu& gpu, const std::function<void()>& enqueue) {
  constexpr int kRepeats = 10;
  const Event start = make_event(cudaEventDefault);
  const Event end = make_event(cudaEventDefault);
  enqueue();
  check(cudaEventRecord(start.get(), gpu.stream));
  for (int i = 0; i < kRepeats; ++i) enqueue();
  check(cudaEventRecord(end.get(), gpu.stream));
  check(cudaEventSynchronize(end.get()));
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
  return milliseconds / 1e3 / kRepeats;
}

}  // namespace

Ceilings measure_ceilings(Gpu& gpu) {
  constexpr int64_t kBytes = int64_t{1} << 30;
  constexpr int kSide = 8192;
  constexpr int64_t kMatrixBytes = int64_t{2} * kSide * kSide;
  const DeviceMemory memory = allocate_device(kBytes);
  std::byte* start = memory.get();
  // Zeros would draw less power and run faster than real data.
  fill_dummy(gpu, start, DType::kBF16, kBytes / 2, {1, -0.5F, 1});
  const Gemm gemm{.x = start,
                  .x_stride = kSide,
                  .weight = start + kMatrixBytes,
                  .out = start + 2 * kMatrixBytes,
                  .out_stride = kSide,
                  .out_dtype = DType::kBF16,
                  .m = kSide,
                  .n = kSide,
                  .k = kSide,
                  .workspace = start + 3 * kMatrixBytes,
                  .workspace_bytes = kMatrixBytes};
  return {kBytes / seconds_for(gpu, [&] { read_through(gpu, start, kBytes); }),
          2.0 * kSide * kSide * kSide / seconds_for(gpu, [&] { run_gemm(gpu, gemm); })};
}

}  // namespace strait::cuda
