add_library(strait_checkpoint STATIC
  config.cc config_check.cc config_overrides.cc generation_config.cc input_file.cc json_object.cc
  mapped_rows.cc safetensors.cc safetensors_header.cc streams_config.cc)
set_source_files_properties(config_overrides.cc PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(streams_config.cc PROPERTIES COMPILE_OPTIONS -Og)
target_link_libraries(strait_checkpoint PUBLIC strait_base PRIVATE nlohmann_json::nlohmann_json)

add_subdirectory(quantised)
add_subdirectory(gguf)
add_subdirectory(hub)
