add_executable(gguf_tensor gguf_tensor.cc)
target_link_libraries(gguf_tensor PRIVATE strait_gguf)
target_compile_options(gguf_tensor PRIVATE -O0)

add_executable(write_logits write_logits.cc)
target_link_libraries(write_logits PRIVATE strait_engine)
target_compile_options(write_logits PRIVATE -O0)
