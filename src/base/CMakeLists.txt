add_library(strait_base STATIC coded_row.cc dtype.cc format_bytes.cc lib_folder.cc)
target_include_directories(strait_base PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(strait_base PUBLIC fmt::fmt PRIVATE ${CMAKE_DL_LIBS})

# Quantising on load converts every weight, and -O2 leaves these loops scalar.
set_source_files_properties(dtype.cc PROPERTIES COMPILE_OPTIONS -O3)
