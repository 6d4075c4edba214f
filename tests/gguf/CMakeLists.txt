add_executable(gguf_tensor gguf_tensor.cc)
target_link_libraries(gguf_tensor PRIVATE strait_gguf)
target_compile_options(gguf_tensor PRIVATE -O0)
