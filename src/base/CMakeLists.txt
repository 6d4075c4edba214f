add_library(strait_base STATIC coded_row.cc dtype.cc)
target_include_directories(strait_base PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(strait_base PUBLIC fmt::fmt)
