add_library(libstrait SHARED boundary.cc c_api.cc event_stream.cc loaded_model.cc)
add_library(strait::strait ALIAS libstrait)
target_include_directories(libstrait
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(libstrait PRIVATE strait_api strait_cli strait_grammar strait_json_body)
target_compile_definitions(libstrait PRIVATE STRAIT_VERSION="${PROJECT_VERSION}")
target_compile_options(libstrait PRIVATE -O1)  # it does a little for each token

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(libstrait PROPERTIES OUTPUT_NAME strait EXPORT_NAME strait
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports})
# It stays loaded after dlclose(), since threads and the CUDA module may still use it.
target_link_options(libstrait PRIVATE
  LINKER:--version-script=${exports},--no-undefined,--as-needed,--gc-sections,-z,nodelete)
