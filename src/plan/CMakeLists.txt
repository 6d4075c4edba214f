add_library(strait_plan STATIC
  buffers.cc cpu_kernels.cc cuda_kernels.cc host_table.cc ledger.cc make_schedule.cc ops.cc
  quantise_inputs.cc recorder.cc schedule.cc step.cc value.cc weight.cc)
target_link_libraries(strait_plan PUBLIC strait_base)
set_source_files_properties(weight.cc PROPERTIES COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math")

# These open whole namespaces, which should not reach the files after them.
set_source_files_properties(cpu_kernels.cc cuda_kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
