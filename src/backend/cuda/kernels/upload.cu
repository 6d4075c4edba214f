// The first kernel of a step. It reads the host's pinned tables itself, which is quicker than a
// copy on another engine.
#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 256;

// One block a sequence.
__global__ void upload_kernel(const __grid_constant__ StepUpload a) {
  __shared__ uint64_t words[sizeof(StepTables::Member) / sizeof(uint64_t)];
  if (threadIdx.x < sizeof(words) / sizeof(uint64_t)) {
    words[threadIdx.x] =
        reinterpret_cast<const uint64_t*>(a.host.sequences + blockIdx.x)[threadIdx.x];
  }
  // The other warps copy the flat tables meanwhile.
  if (threadIdx.x >= kWarp) {
    const int first = blockIdx.x * (kThreads - kWarp) + threadIdx.x - kWarp;
    const int step = gridDim.x * (kThreads - kWarp);
    for (int i = first; i < a.pages; i += step) a.device.pages[i] = a.host.pages[i];
    for (int i = first; i < a.saves; i += step) a.device.saves[i] = a.host.saves[i];
    for (int i = first; i < a.biases; i += step) a.device.biases[i] = a.host.biases[i];
    for (int i = first; i < a.chunks; i += step) a.device.chunks[i] = a.host.chunks[i];
    for (int i = first; i < a.padded_outputs; i += step) {
      a.device.outputs[i] = i < a.header.outputs ? a.host.outputs[i] : StepTables::Output{};
    }
    for (int i = a.header.rows + first; i < a.padded_rows; i += step)
      a.device.rows[i] = {0, 0, -1, 0};
    if (first == 0) *a.device.header = a.header;
  }
  __syncthreads();

  StepTables::Member sequence = *reinterpret_cast<const StepTables::Member*>(words);
  const SlotProgress& progress = a.progress[sequence.slot];
  if (sequence.position == kSlotLength) sequence.position = progress.length;
  sequence.folded = sequence.position == 0 ? 0 : progress.folded;
  if (threadIdx.x == 0) a.device.sequences[blockIdx.x] = sequence;
  if (threadIdx.x == kWarp && a.host_progress != nullptr) a.host_progress[sequence.slot] = progress;
  for (int i = threadIdx.x; i < sequence.rows; i += kThreads) {
    const int token = a.host.rows[sequence.first_row + i].token;
    const int position = sequence.position + i;
    a.device.rows[sequence.first_row + i] = {
        progress.resolve(token), position,
        a.host.pages[sequence.first_page + position / kPageTokens], static_cast<int>(blockIdx.x)};
  }
}

}  // namespace

void upload_step(Gpu& gpu, StepUpload upload) {
  gpu.launch(reinterpret_cast<const void*>(upload_kernel), upload.header.sequences, kThreads, 0,
             &upload, false);
}

}  // namespace strait::cuda
