strait_test(checkpoint_test SOURCES config_test.cc quantised_test.cc safetensors_test.cc
  LIBRARIES strait_checkpoint)
target_compile_options(checkpoint_test PRIVATE -O0)
