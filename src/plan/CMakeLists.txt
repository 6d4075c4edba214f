add_library(strait_plan STATIC
  buffers.cc cpu_kernels.cc cuda_kernels.cc host_table.cc ledger.cc ops.cc quantise_inputs.cc
  recorder.cc schedule.cc step.cc value.cc weight.cc)
target_link_libraries(strait_plan PUBLIC strait_base)
set_source_files_properties(weight.cc PROPERTIES COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math")
