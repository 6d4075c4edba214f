add_library(strait_reference STATIC draft_ops.cc maths.cc ops.cc reference.cc sampler.cc
  sparse_ops.cc stream_ops.cc)
target_link_libraries(strait_reference PUBLIC strait_plan PRIVATE Threads::Threads)
# The plain loops of maths.cc need the vectoriser to be quick enough for real widths.
target_compile_options(strait_reference PRIVATE -O3)
