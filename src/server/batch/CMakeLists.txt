add_library(strait_batch STATIC batch.cc file.cc line_reader.cc request_file.cc result_file.cc)
target_link_libraries(strait_batch PUBLIC strait_engine PRIVATE strait_server strait_api)
target_include_directories(strait_batch SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
target_compile_options(strait_batch PRIVATE -O1)
