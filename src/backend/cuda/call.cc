#include "backend/cuda/call.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "plan/cuda_packing.h"

namespace strait::cuda {
namespace {

cudaLaunchAttribute in_clusters(unsigned blocks) {
  return {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {blocks, 1, 1}}};
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) {
    fail("the GPU is out of memory; lower --gpu-memory-utilization or --max-model-len");
  }
  if (status != cudaSuccess) fail("CUDA failed: {}", cudaGetErrorString(status));
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS failed: {}", cublasLtGetStatusString(status));
}

int Gpu::configure(const void* kernel) {
  if (const auto known = static_shared_bytes.find(kernel); known != static_shared_bytes.end())
    return known->second;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shared_bytes - static_cast<int>(attributes.sharedSizeBytes)));
  // Two kernels overlap on a multiprocessor only if they split its memory the same way.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared));
  return static_shared_bytes[kernel] = static_cast<int>(attributes.sharedSizeBytes);
}

void Gpu::launch_on_half(const void* kernel, dim3 grid, int threads, int shared, void* arguments,
                         std::optional<int> idle_warps) {
  const int own = configure(kernel);
  const bool fits = dependent_launch && std::cmp_less_equal(grid.x * grid.y, multiprocessors) &&
                    own + shared <= smaller_half();
  const bool smaller = fits && idle_warps && !took_smaller_half;
  if (fits) shared = (smaller ? smaller_half() : larger_half()) - own;
  launch(kernel, grid, threads + (smaller ? 32 * *idle_warps : 0), shared, arguments, true);
  took_smaller_half = smaller;
}

void Gpu::launch(const void* kernel, dim3 grid, int threads, int shared, void* arguments,
                 bool dependent, unsigned cluster) {
  took_smaller_half = false;
  if (const int needed = configure(kernel) + shared; needed > shared_bytes) {
    fail("this model needs {} bytes of shared memory and the GPU has {}; use --device cpu", needed,
         shared_bytes);
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{grid, dim3(threads), static_cast<size_t>(shared), stream,
                            attributes.data()};
  if (dependent && dependent_launch) {
    attributes[config.numAttrs++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                     .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (cluster > 1) attributes[config.numAttrs++] = in_clusters(cluster);
  check(cudaLaunchKernelExC(&config, kernel, &arguments));
}

int Gpu::most_clusters(const void* kernel, int threads, int shared, unsigned cluster) {
  const auto [known, is_new] = known_clusters.try_emplace({kernel, shared, cluster});
  if (!is_new) return known->second;
  configure(kernel);
  cudaLaunchAttribute size = in_clusters(cluster);
  const cudaLaunchConfig_t config{cluster, dim3(threads), static_cast<size_t>(shared),
                                  stream,  &size,         1};
  check(cudaOccupancyMaxActiveClusters(&known->second, kernel, &config));
  return known->second;
}

Rows<std::byte> Call::bytes(ValueId id) const {
  const Value& value = schedule.plan.values[id];
  const int size = size_of(value.dtype);
  return {address(id, size), static_cast<int>(value.stride * size),
          static_cast<int>(value.row_bytes())};
}

int Call::rows(ValueId id) const {
  return static_cast<int>(rows_of(schedule.plan.values[id].extent, launch.rows, shape));
}

WeightView Call::weight(WeightId id) const {
  if (id == kNoWeight) return {};
  const Weight& weight = schedule.plan.weights[id];
  return {gpu.weights + schedule.weight_offsets[id],
          weight.dtype,
          gpu.square_scales[id] != 0,
          weight.rows,
          weight.columns,
          weight.format,
          cuda_padded_rows(weight),
          is_fp8(weight.format) ? Fp8Rows{0, weight.columns}.stride()
          : weight.quantised()  ? 0
                                : static_cast<int>(weight.row_bytes())};
}

NormView Call::norm(const op::NormWeight& norm) const {
  return {weight(norm.weight), norm.offset, norm.epsilon};
}

bool Call::may_let_next_start_early() const {
  const std::string_view next = &launch != &program.launches.back() ? (&launch)[1].kernel : "";
  // A gdn_convolve that is left out has a matmul after it, or a kernel that waits at once.
  constexpr auto kPatient = std::to_array<std::string_view>(
      {"matvec", "experts_up_matvec", "matmul", "matmul_fp8", "gdn_step", "gdn_convolve"});
  return std::ranges::find(kPatient, next) != kPatient.end();
}

std::byte* Call::address(ValueId id, int element_bytes) const {
  const Value& value = schedule.plan.values[id];
  if (size_of(value.dtype) != element_bytes) {
    fail("the kernel {} cannot take {} as {}", launch.kernel, value.name, name_of(value.dtype));
  }
  if (program.offsets[id] == kOnChip) return nullptr;
  return (value.persistent() ? gpu.cache : gpu.arena) + program.offsets[id];
}

}  // namespace strait::cuda
