add_library(strait_checkpoint STATIC
  config.cc config_check.cc generation_config.cc input_file.cc json_object.cc safetensors.cc
  safetensors_header.cc)
target_link_libraries(strait_checkpoint PUBLIC strait_base PRIVATE nlohmann_json::nlohmann_json)

add_subdirectory(quantised)
add_subdirectory(gguf)
add_subdirectory(hub)
