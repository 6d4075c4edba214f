#include "backend/cuda/call.h"

#include "base/error.h"

namespace strait::cuda {

void check(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) {
    fail("the GPU is out of memory; lower --gpu-memory-utilization or --max-model-len");
  }
  if (status != cudaSuccess) fail("CUDA failed: {}", cudaGetErrorString(status));
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS failed: {}", cublasLtGetStatusString(status));
}

void Gpu::launch(const void* kernel, dim3 grid, int threads, int shared, void* arguments,
                 bool dependent) {
  if (configured_kernels.insert(kernel).second) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes - static_cast<int>(attributes.sharedSizeBytes)));
    // Two kernels overlap on a multiprocessor only if they split its memory the same way.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
  }
  if (shared > shared_bytes) {
    fail("this model needs {} bytes of shared memory and the GPU has {}; use --device cpu", shared,
         shared_bytes);
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid,   dim3(threads), static_cast<size_t>(shared),
                                  stream, &overlap,      dependent && dependent_launch ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, &arguments));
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
          weight.rows,
          weight.columns,
          weight.format,
          cuda_padded_rows(weight)};
}

NormView Call::norm(const op::NormWeight& norm) const {
  return {weight(norm.weight), norm.offset, norm.epsilon};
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
