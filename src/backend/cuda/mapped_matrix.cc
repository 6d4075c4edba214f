#include "backend/cuda/mapped_matrix.h"

#include <cudaTypedefs.h>

#include <array>

#include "base/error.h"

namespace strait::cuda {

CUtensorMap map_matrix(const Call& call, const WeightView& matrix, int box_rows, int box_chunks) {
  CUtensorMap map{};
  if (!call.schedule.options.fp8_products || matrix.row_bytes == 0) return map;
  // The module is not linked against the driver, so that it builds where there is none.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  // Where rows end within a chunk, it goes on into the next row. The input has zeros there.
  const auto sizes =
      std::to_array<cuuint64_t>({kCudaChunkBytes, cuuint64_t(matrix.padded_rows),
                                 cuuint64_t(ceil_div(matrix.row_bytes, kCudaChunkBytes))});
  const auto strides = std::to_array<cuuint64_t>({cuuint64_t(matrix.row_bytes), kCudaChunkBytes});
  const auto box =
      std::to_array<cuuint32_t>({kCudaChunkBytes, cuuint32_t(box_rows), cuuint32_t(box_chunks)});
  const std::array steps{1U, 1U, 1U};
  const CUresult status = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<std::byte*>(matrix.data), sizes.data(),
      strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B,
      box_chunks == 1 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("CUDA cannot describe a matrix (error {})", int{status});
  return map;
}

}  // namespace strait::cuda
