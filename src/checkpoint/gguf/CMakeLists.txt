add_library(strait_gguf STATIC
  block_types.cc config.cc container.cc metadata.cc tensors.cc tokenizer.cc view.cc)
target_link_libraries(strait_gguf PUBLIC strait_checkpoint)

# Only the decoding of blocks is worth a full optimisation's time in the first build.
set_source_files_properties(config.cc container.cc tensors.cc tokenizer.cc
  PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(metadata.cc view.cc PROPERTIES COMPILE_OPTIONS -O1)
