#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <type_traits>

#include "backend/cuda/call.h"

// Owners of what the CUDA runtime hands out.
namespace strait::cuda {

template <auto kRelease>
struct Release {
  void operator()(auto* handle) const { kRelease(handle); }
};

template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<kRelease>>;

using DeviceMemory = Owned<std::byte*, cudaFree>;
using PinnedMemory = Owned<std::byte*, cudaFreeHost>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using Cublas = Owned<cublasLtHandle_t, cublasLtDestroy>;

DeviceMemory allocate_device(int64_t bytes);

// Kernels can read and write it at the same address.
PinnedMemory allocate_pinned(int64_t bytes);

Stream make_stream();
Event make_event(unsigned flags);
Cublas make_cublas();

// Two kernels whose blocks wait for each other could each get a part of the card, and hang. So one
// model of a process at a time may run such kernels, and none under MPS. Null if it may not.
using Claim = std::unique_ptr<std::atomic_flag, void (*)(std::atomic_flag*)>;
Claim claim_waiting();

// Records what `enqueue` puts on the stream.
Graph capture(cudaStream_t stream, const std::function<void()>& enqueue);

}  // namespace strait::cuda
