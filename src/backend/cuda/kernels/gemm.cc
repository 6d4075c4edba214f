// Dense bf16 projections of many rows, through cuBLASLt.
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {

// cuBLAS is column-major, so it computes out' = weight x'. The descriptors live on the stack, and
// the library caches its choice of algorithm.
void run_gemm(Gpu& gpu, const Gemm& gemm) {
  cublasLtMatmulDescOpaque_t product{};
  check(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    check(cublasLtMatmulDescSetAttribute(&product, attribute, static_cast<const void*>(&value),
                                         sizeof(value)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (gemm.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
  }
  cublasLtMatrixLayoutOpaque_t weight{};
  cublasLtMatrixLayoutOpaque_t x{};
  cublasLtMatrixLayoutOpaque_t out{};
  check(cublasLtMatrixLayoutInit(&weight, CUDA_R_16BF, gemm.k, gemm.n, gemm.k));
  check(cublasLtMatrixLayoutInit(&x, CUDA_R_16BF, gemm.k, gemm.m, gemm.x_stride));
  check(cublasLtMatrixLayoutInit(&out, gemm.out_dtype == DType::kF32 ? CUDA_R_32F : CUDA_R_16BF,
                                 gemm.n, gemm.m, gemm.out_stride));

  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublasLtMatmulPreferenceInit(&preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, gemm.workspace_bytes);
  // Split sums are added in f32 and in a fixed order.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t{16});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t{16});
  cublasLtMatmulHeuristicResult_t choice{};
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(gpu.cublas, &product, &weight, &x, &out, &out, &preference,
                                       1, &choice, &found));
  const float one = 1;
  const float zero = 0;
  check(cublasLtMatmul(gpu.cublas, &product, &one, gemm.weight, &weight, gemm.x, &x, &zero,
                       gemm.out, &out, gemm.out, &out, &choice.algo, gemm.workspace,
                       gemm.workspace_bytes, gpu.stream));
}

}  // namespace strait::cuda
