#include "backend/cuda/resources.h"

namespace strait::cuda {

DeviceMemory allocate_device(int64_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return DeviceMemory(static_cast<std::byte*>(memory));
}

PinnedMemory allocate_pinned(int64_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped));
  return PinnedMemory(static_cast<std::byte*>(memory));
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags));
  return Event(event);
}

Cublas make_cublas() {
  cublasLtHandle_t handle = nullptr;
  check(cublasLtCreate(&handle));
  return Cublas(handle);
}

Claim claim_waiting() {
  static std::atomic_flag claimed;
  int is_shared = 0;
  check(cudaDeviceGetAttribute(&is_shared, cudaDevAttrMpsEnabled, 0));
  return {is_shared != 0 || claimed.test_and_set() ? nullptr : &claimed,
          [](std::atomic_flag* flag) { flag->clear(); }};
}

Graph capture(cudaStream_t stream, const std::function<void()>& enqueue) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  try {
    enqueue();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph));
  const Owned<cudaGraph_t, cudaGraphDestroy> recorded(graph);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph));
  Graph owned(executable);
  check(cudaGraphUpload(executable, stream));
  return owned;
}

}  // namespace strait::cuda
