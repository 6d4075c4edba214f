// Dense projections of many rows, through cuBLASLt.
#include "backend/cuda/kernels/kernels.h"
#include "plan/cuda_packing.h"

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
  const bool fp8 = gemm.x_scales != nullptr;
  if (fp8) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.weight_scales);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.x_scales);
  }
  const cudaDataType operands = fp8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
  cublasLtMatrixLayoutOpaque_t weight{};
  cublasLtMatrixLayoutOpaque_t x{};
  cublasLtMatrixLayoutOpaque_t out{};
  check(cublasLtMatrixLayoutInit(&weight, operands, gemm.k, gemm.n, gemm.k));
  check(cublasLtMatrixLayoutInit(&x, operands, gemm.k, gemm.m, gemm.x_stride));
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

void matmul(const Call& call) {
  const auto& project = call.op<op::Project>();
  const Value& out = call.schedule.plan.values[project.outs.front()];
  const bool fp8 = project.x_scales != kNoValue;
  // With block scales the library takes rows in fours. The extra ones are read by nobody.
  const int rows = round_up(call.rows(project.x), fp8 ? 4 : 1);
  for (const op::Segment& segment : project.segments) {
    const WeightView matrix = call.weight(segment.matrix);
    const WeightView bias = call.weight(segment.bias);
    const bool suits_library = fp8 ? bias.data == nullptr && rows <= call.program.max_rows
                                   : matrix.format == Format::kFloat &&
                                         matrix.dtype == DType::kBF16 && bias.dtype == DType::kBF16;
    if (!suits_library) {
      matmul_segment(call, project, segment);
      continue;
    }
    const Rows<std::byte> workspace = call.bytes(call.launch.scratch.front());
    Gemm gemm{.x = call.bytes(project.x).data,
              .x_stride = call.schedule.plan.values[project.x].stride,
              .weight = matrix.data,
              .bias = bias.data,
              .out = call.bytes(project.outs.front()).data +
                     (segment.column - out.column) * size_of(out.dtype),
              .out_stride = out.stride,
              .out_dtype = out.dtype,
              .m = rows,
              .n = matrix.padded_rows,
              .k = matrix.columns,
              .workspace = workspace.data,
              .workspace_bytes = static_cast<size_t>(workspace.width)};
    if (fp8) {
      float* by_block = call.value<float>(call.launch.scratch.back()).data;
      transpose_scales(call, call.value<float>(project.x_scales), call.rows(project.x), by_block,
                       rows);
      gemm.x_scales = by_block;
      gemm.weight_scales = matrix.data + Fp8Rows{matrix.padded_rows, matrix.columns}.scale_at(0, 0);
    }
    run_gemm(call.gpu, gemm);
  }
}

}  // namespace strait::cuda
