# Hopper's own code, and PTX that the driver compiles for any other card from Ampere on.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 90a-real 80-virtual)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.9 REQUIRED)

add_library(strait_cuda MODULE
  call.cc ceilings.cc cuda_backend.cc load_weights.cc mailbox.cc ngram_fetcher.cc resources.cc
  kernels/attention.cu kernels/copy_cache.cu kernels/embed.cu kernels/short_product.cu
  kernels/gdn_chunks.cu kernels/gdn_rows.cu kernels/gdn_step.cu kernels/gemm.cc kernels/gather.cu
  kernels/index_store.cu kernels/matmul.cc kernels/decoding_matmul.cu kernels/direct_matmul.cc
  kernels/direct_kernel.cu mapped_matrix.cc kernels/matvec.cc kernels/ngram_layer.cu kernels/pack.cu
  kernels/read_streams.cu kernels/rotate.cu kernels/route.cu kernels/rowwise.cu kernels/sample.cu
  kernels/select_blocks.cu kernels/square_matmul.cu
  kernels/draft_rows.cu kernels/upload.cu kernels/utility.cu)
set_target_properties(strait_cuda PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
target_compile_options(strait_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--ftz=true>")
target_link_libraries(strait_cuda PRIVATE
  strait_plan CUDA::cudart_static CUDA::cublasLt Threads::Threads)

if(STRAIT_TESTS)
  add_executable(wide_activations ${PROJECT_SOURCE_DIR}/bench/wide_activations.cu)
  set_target_properties(wide_activations PROPERTIES CUDA_STANDARD 20)
  target_link_libraries(wide_activations PRIVATE CUDA::cublasLt)
endif()
