find_package(hwy 1.4 CONFIG REQUIRED)

add_library(strait_cpu STATIC coded_strip.cc copying_kernels.cc cpu_backend.cc flash_next_kernels.cc
  host.cc integer_kernels.cc kernels.cc load.cc mapping.cc pool.cc step_state.cc)
target_link_libraries(strait_cpu PUBLIC strait_plan PRIVATE hwy::hwy Threads::Threads)

# Every instruction set compiles all the kernels again, so only those that differ for them stay:
# AVX2, AVX-512 with and without BF16 dot products, and NEON with and without dot products.
target_compile_definitions(strait_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_AVX3_DL|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE|HWY_NEON)")
set(kernel_options -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernel_options -march=haswell -maes -mtune=generic)
endif()
set_source_files_properties(coded_strip.cc flash_next_kernels.cc integer_kernels.cc kernels.cc
  PROPERTIES COMPILE_OPTIONS "${kernel_options}" SKIP_UNITY_BUILD_INCLUSION ON)
