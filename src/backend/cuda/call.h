#pragma once

#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <map>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "backend/cuda/exchange.h"
#include "backend/cuda/ring.h"
#include "plan/cuda_kernels.h"
#include "plan/cuda_step.h"
#include "plan/schedule.h"

namespace strait::cuda {

// The model dtype: the schedule refuses any other on this device.
using Act = __nv_bfloat16;

// Each throws on failure.
void check(cudaError_t status);
void check(cublasStatus_t status);

// A value in device memory. `data` is null if the value is absent or stays on the chip.
template <class T>
struct Rows {
  T* data = nullptr;
  int stride = 0;
  int width = 0;

  STRAIT_PORTABLE T* operator[](int row) const { return data + int64_t{row} * stride; }
  STRAIT_PORTABLE explicit operator bool() const { return data != nullptr; }
};

// A weight in device memory: row-major floats, Fp8Rows or Bricks. `data` is null if it is absent.
struct WeightView {
  const std::byte* data = nullptr;
  DType dtype = DType::kBF16;
  bool square_scales = false;  // it is FP8, and each 128 rows have the same scales
  int rows = 0;                // of one group
  int columns = 0;
  Format format = Format::kFloat;
  int padded_rows = 0;  // of all groups
  int row_bytes = 0;    // if it is row-major

  STRAIT_PORTABLE bool is_bricks() const { return row_bytes == 0; }

  // The row whose FP8 scales are read in place of this one's, so that few come from memory.
  STRAIT_PORTABLE int scale_row(int row) const { return square_scales ? row & -128 : row; }
};

struct NormView {
  WeightView weight;
  float offset = 0;
  float epsilon = 0;
};

// The device, and what lies on it.
struct Gpu {
  cudaStream_t stream = nullptr;
  cublasLtHandle_t cublas = nullptr;
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that a block can have
  bool dependent_launch = false;
  bool blocks_may_wait = false;  // for others of their kernel; see claim_waiting()
  std::byte* weights = nullptr;
  std::byte* cache = nullptr;
  std::byte* arena = nullptr;
  Exchange* exchange = nullptr;
  std::vector<uint8_t> square_scales;                        // of each weight; see WeightView
  std::unordered_map<const void*, int> static_shared_bytes;  // of each kernel that has run
  std::map<std::tuple<const void*, int, unsigned>, int> known_clusters;  // see most_clusters()
  bool took_smaller_half = false;                                        // the latest kernel did

  // Two blocks of shared memory that fill a multiprocessor, with the 1,024 bytes that the driver
  // adds to each. Two of the larger do not fit.
  int smaller_half() const { return (shared_bytes - 1024) / 2 - 128; }
  int larger_half() const { return smaller_half() + 256; }

  // The most dynamic shared memory of a kernel with a ring.
  int ring_room() const { return shared_bytes - Ring::kStaticBytes; }

  void launch(const void* kernel, dim3 grid, int threads, int shared, void* arguments,
              bool dependent, unsigned cluster = 1);

  // How many clusters of so many blocks can run at once.
  int most_clusters(const void* kernel, int threads, int shared, unsigned cluster);

  void launch_on_half(const void* kernel, dim3 grid, int threads, int shared, void* arguments,
                      std::optional<int> idle_warps);

  // Returns the bytes of its own shared arrays.
  int configure(const void* kernel);
};

// One launch of a program, for the host function that starts its kernels. In a graph `shape` is the
// bucket's, and kernels read the true counts from `step`.
struct Call {
  Gpu& gpu;
  const Schedule& schedule;
  const Program& program;
  const Launch& launch;
  const StepTables& step;
  StepShape shape;
  int chunks;

  // The op of this type that the launch is known to have.
  template <class T>
  const T& op(int skip = 0) const {
    return *launch.find<T>(skip);
  }

  template <class T = Act>
  Rows<T> value(ValueId id) const {
    if (id == kNoValue) return {};
    return {reinterpret_cast<T*>(address(id, sizeof(T))),
            static_cast<int>(schedule.plan.values[id].stride),
            static_cast<int>(schedule.plan.values[id].width)};
  }

  // The same as bytes, for a kernel that takes several dtypes.
  Rows<std::byte> bytes(ValueId id) const;

  // How many rows of this value the launch works on.
  int rows(ValueId id) const;
  WeightView weight(WeightId id) const;
  NormView norm(const op::NormWeight& norm) const;

  // Starts a kernel that may begin while the one before it still runs; see await_previous().
  template <class Arguments>
  void start(void (*kernel)(Arguments), dim3 grid, int threads, int shared,
             Arguments arguments) const {
    gpu.launch(reinterpret_cast<const void*>(kernel), grid, threads, shared, &arguments, true);
  }

  // The same for a kernel that should have one block on each multiprocessor, beside one of the
  // kernel before. The card would put two on some and none on others, which doubles the time. So
  // such kernels take turns: one gets over half the shared memory, and the next has so many
  // `idle_warps` more that it takes over half the registers. Without those it takes the memory.
  template <class Arguments>
  void start_on_half(void (*kernel)(Arguments), dim3 grid, int threads, int shared,
                     Arguments arguments, std::optional<int> idle_warps) const {
    gpu.launch_on_half(reinterpret_cast<const void*>(kernel), grid, threads, shared, &arguments,
                       idle_warps);
  }

  // Whether this launch's successor may start as soon as there is room, perhaps before the kernels
  // ahead of this one have ended. Until its wait, it then reads only weights, the tables of the
  // step and the cache of earlier ones.
  bool may_let_next_start_early() const;

 private:
  // Throws if the plan's dtype has another size than the kernel's.
  std::byte* address(ValueId id, int element_bytes) const;
};

}  // namespace strait::cuda
