#include "backend/cuda/mapped_matrix.h"

#include <cudaTypedefs.h>

#include <array>

#include "base/error.h"
#include "plan/cuda_packing.h"

namespace strait::cuda {
namespace {

struct Axis {
  int size;
  int stride;  // in bytes
  int box;
};

// Runs of so many bytes, along two axes.
CUtensorMap map_runs(const std::byte* data, int run_bytes, Axis rows, Axis chunks,
                     CUtensorMapSwizzle swizzle) {
  // The module is not linked against the driver, so that it builds where there is none.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint32_t run = run_bytes / sizeof(uint64_t);
  const auto sizes =
      std::to_array<cuuint64_t>({run, cuuint64_t(rows.size), cuuint64_t(chunks.size)});
  const auto strides =
      std::to_array<cuuint64_t>({cuuint64_t(rows.stride), cuuint64_t(chunks.stride)});
  const auto box = std::to_array<cuuint32_t>({run, cuuint32_t(rows.box), cuuint32_t(chunks.box)});
  const std::array steps{1U, 1U, 1U};
  CUtensorMap map{};
  const CUresult status = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 3, const_cast<std::byte*>(data), sizes.data(),
      strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
      chunks.box == 1 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("CUDA cannot describe a matrix (error {})", int{status});
  return map;
}

}  // namespace

CUtensorMap map_matrix(const Call& call, const WeightView& matrix, int box_rows, int box_chunks) {
  if (!call.schedule.options.hopper || matrix.is_bricks()) return {};
  // Where rows end within a chunk, it goes on into the next row. The input has zeros there.
  return map_runs(matrix.data, kCudaChunkBytes, {matrix.padded_rows, matrix.row_bytes, box_rows},
                  {ceil_div(matrix.row_bytes, kCudaChunkBytes), kCudaChunkBytes, box_chunks},
                  CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap map_bricks(const WeightView& matrix, int box_rows) {
  const int bytes = Bricks(layout_of(matrix.format)).bytes();
  const int across = ceil_div(matrix.columns, Bricks::kColumns);
  return map_runs(matrix.data, bytes,
                  {matrix.padded_rows / Bricks::kRows, across * bytes, box_rows / Bricks::kRows},
                  {across, bytes, 1}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace strait::cuda
